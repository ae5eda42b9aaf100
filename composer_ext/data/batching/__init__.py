"""From samples to batches: their order, their mixture, and their layout."""
