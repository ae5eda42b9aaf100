"""Give a loaded tokenizer or model the vocabulary that a run keeps. A teacher is trimmed alike, so their ids agree."""

import itertools
import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedTokenizerBase

from composer_ext.data.tokenizing import encoding
from composer_ext.data.tokenizing.examples import Example
from composer_ext.data.tokenizing.samples import Samples
from composer_ext.models import wrappers
from composer_ext.pruning import vocabulary
from composer_ext.stack import tokenizers


def trim_tokenizer(tokenizer: Any, kept: Sequence[int]) -> PreTrainedTokenizerBase:
    other_files = {
        name: contents for name, contents in tokenizer.other_files.items() if name not in tokenizers.VOCABULARIES
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tokenizers.save(tokenizer, folder)
        rules, settings = (
            json.loads((folder / f"{file}.json").read_bytes()) for file in ("tokenizer", "tokenizer_config")
        )
        for file in tokenizers.VOCABULARIES:
            (folder / file).unlink(missing_ok=True)
        for key in ("added_tokens_decoder", "auto_map"):  # tokenizer.json says all that they did.
            settings.pop(key, None)
        (folder / "tokenizer.json").write_text(json.dumps(vocabulary.trimmed_tokenizer(rules, kept)))
        (folder / "tokenizer_config.json").write_text(
            json.dumps({**settings, "tokenizer_class": tokenizers.BY_ITS_FILE})
        )
        trimmed = tokenizers.load(name)
    trimmed.other_files = other_files
    return trimmed


def trim_config(config: Any, kept: Sequence[int]) -> None:
    for each in {id(each): each for each in (config, config.get_text_config())}.values():
        each.update(vocabulary.changed_settings(each.to_dict(), kept))


def trim_model(model: Any, kept: Sequence[int]) -> None:
    rows, head = torch.tensor(kept), model.get_output_embeddings()
    towers = set(wrappers.tower_modules(model).values())
    tables = [each for each in model.modules() if isinstance(each, nn.Embedding) and each not in towers]
    tables = [table for table in tables if table.num_embeddings > max(kept)]  # Not that of the positions.
    for weight in {weight for module in (*tables, head) for weight in module.parameters(recurse=False)}:
        weight.data = weight.data[rows]
    for table in tables:
        table.num_embeddings = len(kept)
        table.padding_idx = kept.index(table.padding_idx) if table.padding_idx in kept else None
    head.out_features = len(kept)
    trim_config(model.config, kept)
    for module in (module for module in model.modules() if "vocab_size" in vars(module)):
        module.vocab_size = len(kept)
    if model.generation_config is not None:
        vars(model.generation_config).update(vocabulary.changed_settings(model.generation_config.to_dict(), kept))


@dataclass(frozen=True)
class Retokenized:
    """The text of some samples in another tokenizer's tokens, of which the same part is trained on."""

    samples: Samples
    made_by: Any
    tokenizer: Any

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Example:
        ids, is_answer, *_ = Example.from_sample(self.samples[index])
        new_ids: list[int] = []
        flags: list[bool] = []
        for flag, run in itertools.groupby(
            zip(ids.tolist(), is_answer.tolist(), strict=True), key=lambda pair: pair[1]
        ):
            tokens = self.made_by.convert_ids_to_tokens([id_ for id_, _ in run])
            same = self.tokenizer.convert_tokens_to_ids(tokens)
            [anew] = encoding.encode([self.made_by.convert_tokens_to_string(tokens)], self.tokenizer, False)
            # A run that begins or ends within a character, or where a space would be added, stays as it is.
            is_same_text = "".join(self.tokenizer.convert_ids_to_tokens(anew)) == "".join(tokens)
            new_ids += anew if is_same_text else same
            flags += [flag] * (len(new_ids) - len(flags))
        return Example(np.array(new_ids, np.int64), np.array(flags), np.zeros(0, np.int64))
