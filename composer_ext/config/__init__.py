"""Load and check a recipe. Nothing here imports torch, so mistakes are reported at once."""
