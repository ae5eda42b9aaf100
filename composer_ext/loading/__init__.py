"""Get a run's models and data ready."""
