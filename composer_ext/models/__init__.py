"""Stock transformers models: their families, loading them, and LoRA adapters."""
