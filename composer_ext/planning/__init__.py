"""What a run will need, and the settings with which it fits."""
