"""Structured pruning: rank units, cut the model, repair what is left."""
