"""What a run is to end in: its formats, and the shapes that meet its target."""

import functools
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from composer_ext import machine
from composer_ext.config.job import Pruning
from composer_ext.config.schema import Config
from composer_ext.errors import ConfigError
from composer_ext.models import formats, hub
from composer_ext.models.architecture import Architecture, Shape
from composer_ext.models.family import AXES
from composer_ext.models.formats import FORMATS, Format
from composer_ext.pruning import vocabulary
from composer_ext.pruning.candidates import Budget, of_parameters
from composer_ext.pruning.target import shapes_for


@dataclass
class Targets:
    config: Config
    model_config: Mapping[str, Any]
    commits: Mapping[str, str]

    @functools.cached_property
    def tokenizer(self) -> dict[str, Any] | None:
        name = self.config.tokenizer.name or self.config.source
        return hub.read_tokenizer(name, self.commits.get(self.config.hub_request(name)))

    @property
    def _named(self) -> list[Format]:
        """A size is that of the first."""
        names = self.config.export.formats
        if names == "auto" or not names:
            names = [formats.USUAL] if self.config.lookup("prune.target.size") else []
        return [FORMATS[name] for name in dict.fromkeys(names)]

    def pruning(self, chosen: Shape | None, kept: Sequence[int] | None) -> Pruning | None:
        """`chosen` is a shape that the run has settled on, and `kept` the tokens, once the data has been read."""
        settings, model_config, small_tables = self.config.prune, self.model_config, False
        if settings is None:
            return None
        wanted, source, step = settings.wanted, Architecture.of(model_config), settings.search.multiple_of
        if "size" in wanted and "parameters" in wanted:
            raise ConfigError("prune.target.size: it takes the place of prune.target.parameters. Set one to null.")
        budget = (
            of_parameters(wanted["parameters"], source.parameters) if "parameters" in wanted and not chosen else None
        )
        tokenizer = self.tokenizer if wanted.keys() & {"size", "vocab_size"} else None
        if "vocab_size" in wanted:
            needed = self._needed_tokens(wanted["vocab_size"])
            assert tokenizer is not None
            kept = kept or vocabulary.choose(tokenizer, needed, [0] * source.config["vocab_size"], wanted["vocab_size"])
            model_config = vocabulary.trimmed_config(model_config, kept)
            source, tokenizer = Architecture.of(model_config), vocabulary.trimmed_tokenizer(tokenizer, kept)
        if "size" in wanted:
            from composer_ext.pruning.size import ExportSize

            format = self._named[0]
            self._require(format, None)
            small_tables = ExportSize(model_config, format, tokenizer, small_tables=False)(source) > wanted["size"]
            size = ExportSize(model_config, format, tokenizer, small_tables)
            budget = Budget(
                "prune.target.size", wanted["size"], size, machine.mebibytes, f"too small for {format.name}"
            )
            step = step or _step(format, source.shape)
        sizes = {axis: size for axis, size in wanted.items() if axis in AXES}
        shapes = [chosen] if chosen else shapes_for(source, sizes, settings.search.keep, step, budget)
        return Pruning(settings, source, shapes, small_tables)

    def _needed_tokens(self, size: int | str) -> set[int]:
        needed = vocabulary.needed(self.tokenizer, self.model_config)
        assert self.tokenizer is not None
        most = len(needed | set(self.tokenizer["model"]["vocab"].values()))
        if isinstance(size, int) and not len(needed) <= size <= most:
            raise ConfigError(
                f"{vocabulary.KEY}: {size} is impossible. This tokenizer has {most} tokens, and needs {len(needed)} "
                "for its bytes and special tokens."
            )
        return needed

    def formats(self, pruning: Pruning | None) -> tuple[list[Format], str | None]:
        """Return those that the run writes, and why there is no GGUF if `auto` finds none."""
        shape = pruning.targets[0] if pruning else None
        for format in self._named:
            self._require(format, shape)
        if self._named or self.config.export.formats != "auto":
            return self._named, None
        problem = formats.problem(FORMATS[formats.USUAL], self.model_config, shape, self.tokenizer)
        return ([], f"There is no GGUF export: {problem}.") if problem else ([FORMATS[formats.USUAL]], None)

    def _require(self, format: Format, shape: Shape | None) -> None:
        if self.config.model.is_mpt:
            raise ConfigError("export.formats: MPT is exported only as huggingface/. Remove this key.")
        if problem := formats.problem(format, self.model_config, shape, self.tokenizer if format.is_gguf else None):
            raise ConfigError(f"export.formats: this model cannot be exported as {format.name}: {problem}.")
        if format.name == "q4_k_m" and not shutil.which(formats.QUANTIZER):
            raise ConfigError(
                f"export.formats: q4_k_m needs {formats.QUANTIZER} on the PATH.\n"
                f"{formats.INSTALL_LLAMA_CPP}, or use q4_0, which needs nothing."
            )


def _step(format: Format, source: Shape) -> int | None:
    """A source whose own rows hold no whole number of a format's steps goes by the largest part of one that they do."""
    step = format.step
    while step > 32 and (source.hidden_size % step or source.intermediate_size % step):
        step //= 2
    return step if step > 1 else None
