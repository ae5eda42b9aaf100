"""Rounding a model to fewer bits, so that it computes what it did on calibration text."""
