"""Ways to train in less memory."""
