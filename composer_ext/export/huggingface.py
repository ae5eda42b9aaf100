"""Write a model as a Hugging Face folder, and check the form of such a folder."""

import copy
import json
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from composer_ext import files, stack
from composer_ext.errors import first_line
from composer_ext.stack import configs, tokenizers
from composer_ext.stack.weights import as_in_files
from composer_ext.tensors.streaming import LazyTensor, write_weights


def save_model(
    path: Path, model: PreTrainedModel, weights: Mapping[str, LazyTensor], tokenizer: PreTrainedTokenizerBase
) -> None:
    """`model` says how to lay the `weights` out, and need have none of its own."""
    with files.atomic(path) as folder:
        folder.mkdir()
        write_weights(folder, as_in_files(model, weights))
        config = copy.deepcopy(model.config)
        setattr(config, stack.DTYPE, next(iter(weights.values())).dtype)
        configs.write(config, folder)
        model.generation_config.to_json_file(folder / "generation_config.json")
        tokenizers.save(tokenizer, folder)


def problem_of_form(folder: Path) -> str | None:
    """Describe the first file of a model or an adapter that is missing, cut short or unreadable.

    This is for folders that have no checksums. It cannot see changed values.
    """
    file = folder / ("adapter_config.json" if any(folder.glob("adapter_*")) else "config.json")
    try:
        json.loads(file.read_bytes())
        weights = list(folder.glob("*.safetensors")) or [folder / "model.safetensors"]
        for file in sorted(folder.glob("*.json")):
            contents = json.loads(file.read_bytes())
            if file.name.endswith(".index.json"):
                weights = [folder / name for name in set(contents["weight_map"].values())]
        for file in weights:
            with safe_open(file, "pt"):  # It holds the file's size against its header.
                pass
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        return f"{file}: {first_line(error)}"
    return None


def copy_model(source: Path, target: Path) -> None:
    """Only weights are linked: people edit the other files, and a link would carry that into the other folder."""
    target.mkdir()
    for file in source.iterdir():
        if file.suffix == ".safetensors":
            with suppress(OSError):  # Not every file system has links.
                os.link(file, target / file.name)
                continue
        if file.is_file():
            shutil.copyfile(file, target / file.name)
