"""Measure models: on held-out data, on tasks, and beside each other."""
