"""Tensors apart from any model: dtypes, mapped files, stochastic rounding and streamed safetensors."""
