"""The losses that a model trains on, as Composer's models."""
