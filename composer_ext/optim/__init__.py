"""The Adam-mini optimizer."""
