"""Measurements too long for the tests. Run each from the checkout: `python -m benchmarks.NAME`."""
