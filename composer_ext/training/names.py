"""What a run keeps in its `save_folder`, by name."""

CONFIG = "config.yaml"
RESULT = "huggingface"
ADAPTER = "adapter"
CUT = "cut"
