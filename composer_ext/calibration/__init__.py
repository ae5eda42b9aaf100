"""Run sample text through a model, one layer at a time."""
