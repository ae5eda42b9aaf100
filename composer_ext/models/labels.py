"""The label of a token that does not count towards the loss."""

IGNORE = -100  # As in transformers, and the default `ignore_index` of torch's cross-entropy.
