"""Self-play fine-tuning (Chen et al., arXiv 2401.01335)."""
