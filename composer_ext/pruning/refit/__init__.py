"""Repair a cut model without training it."""
