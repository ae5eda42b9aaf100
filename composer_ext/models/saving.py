"""Write a model that is in memory as a Hugging Face folder."""

from pathlib import Path

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from composer_ext import files
from composer_ext.models import hub
from composer_ext.tensors.streaming import LazyTensor, write_weights


def save_model(path: Path, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, dtype: torch.dtype) -> None:
    """The weights are converted to `dtype` as they are written, so no second copy of the model is made."""
    all_names = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    tied_names = all_names - {name for name, _ in model.named_parameters()}
    weights = {
        name: LazyTensor.of(tensor, dtype if tensor.is_floating_point() else None)
        for name, tensor in model.state_dict().items()
        if name not in tied_names
    }
    with files.atomic(path) as folder:
        folder.mkdir()
        write_weights(folder, weights)
        config = hub.with_default_attention(model.config)
        config.torch_dtype = dtype
        config.save_pretrained(folder)
        model.generation_config.to_json_file(folder / "generation_config.json")
        tokenizer.save_pretrained(folder)
