"""What every format is written from."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from composer_ext.stack import tokenizers
from composer_ext.tensors.grids import Grid, Rounded
from composer_ext.tensors.streaming import LazyTensor


class LazyModel(NamedTuple):
    origin: str  # What to call it in an error.
    skeleton: PreTrainedModel  # It has the config, and says how to lay the weights out. It needs none of its own.
    weights: Mapping[str, LazyTensor]
    files: Mapping[str, bytes]  # Those of the tokenizer and the generation settings, by name.


class Quantized(Protocol):
    """A model, some of whose weights are rounded to `grids`, by name."""

    model: Any
    grids: Mapping[str, Grid]

    def __getitem__(self, name: str) -> Rounded: ...


def companion_files(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        tokenizers.save(tokenizer, Path(folder))
        if model.generation_config is not None:
            model.generation_config.to_json_file(Path(folder) / "generation_config.json")
        return {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir())}
