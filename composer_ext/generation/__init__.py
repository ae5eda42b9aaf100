"""Sample answers from a model."""
