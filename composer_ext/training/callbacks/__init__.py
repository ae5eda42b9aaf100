"""What a recipe's Trainer does besides training, one callback a file."""
