"""Write a model in a format, and measure what was written. The work waits in a hidden folder, so a kill loses none."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from composer_ext import files, machine
from composer_ext.calibration.text import Calibration
from composer_ext.config.job import Job
from composer_ext.evaluation.comparison import ModelComparison
from composer_ext.evaluation.held_out import require_finite_losses
from composer_ext.export import card, compressed
from composer_ext.export.gguf import file as gguf_file
from composer_ext.export.gguf import ollama
from composer_ext.export.huggingface import copy_model
from composer_ext.export.model import companion_files
from composer_ext.loading import stopping
from composer_ext.loading.data import Data
from composer_ext.loading.frozen import FrozenModels
from composer_ext.models import precisions
from composer_ext.models.architecture import Architecture
from composer_ext.models.decoder import DecoderModules
from composer_ext.models.formats import Format
from composer_ext.parallel import collectives
from composer_ext.parallel.runtime import Runtime
from composer_ext.quantization.importance import mean_squares
from composer_ext.quantization.model import RoundedWeights
from composer_ext.report import answers
from composer_ext.report.tables import mean
from composer_ext.resumable.tensor_store import TensorStore
from composer_ext.runs.folder import RunFolder
from composer_ext.runs.record import Export
from composer_ext.storage import checksums

log = logging.getLogger(__name__)

_FEWEST_TOKENS, _TOKENS_PER_NEURON = 24_576, 4
_HIDDEN_STATES_HELD = 10
_MOST_HELD = 1 << 30  # Bytes of activations that stay where the model computes. More go to scratch files.
_GGUF = "model.gguf"


@dataclass
class Exporter:
    """All ranks must call each method. `comparison` has seen the model that exports are compared with."""

    job: Job
    runtime: Runtime
    data: Data
    work: RunFolder
    scratch: Path
    comparison: ModelComparison
    origin: card.Origin
    compared_with: str = "the model that its last run began with"

    def __post_init__(self) -> None:
        self.frozen = FrozenModels(self.job, self.runtime)

    def make(self, name: str | Path, identity: Any, format: Format, small_tables: bool = False) -> tuple[Path, Export]:
        """Return a finished folder within the work, and its figures. `identity` changes whenever the model does."""
        made_from = files.fingerprint([identity, format.name, small_tables, self.data.tokenizer.vocab_size])
        entry = f"{format.name}-{made_from}"
        folder = self.work.model(entry)
        if folder is None:
            log.info("Writing %s.", format.name)
            store = TensorStore(self.work.root / f"{entry}.layers", [made_from, self.runtime.precision])
            self.work.write_model(entry, self._writer(name, format, small_tables, store))
            collectives.on_first_rank(lambda: files.remove(store.root))
            folder = self.work.fetch_model(entry)
        read = (
            partial(gguf_file.read_into, path=folder / _GGUF)
            if format.is_gguf
            else partial(compressed.read_into, folder=folder)
        )
        options = self.frozen.options(sharded=False)._replace(fill=read, offload_folder=self.scratch)
        measured, _ = self.comparison.of(self.frozen.load(name, options))
        self.frozen.release()
        require_finite_losses(f"The {format.name} export", measured.loss)
        return folder, Export(**{**dict(measured), "bytes": bytes_of(folder)}, made_from=made_from)

    def _writer(
        self, name: str | Path, format: Format, small_tables: bool, store: TensorStore
    ) -> Callable[[Path], None]:
        """Do what needs all ranks, and return the rest."""
        model, tokenizer = self.frozen.load(name, self.frozen.offloaded), self.data.tokenizer
        rounded = RoundedWeights(model, precisions.grids_of(model, format, small_tables), store)
        has_entry = Architecture.if_known(model.config.to_dict(), model) is not None
        if has_entry and any(grid.is_coarse for grid in rounded.grids.values()):
            rounded.calibrate(self._calibration(model))
        squares = mean_squares(DecoderModules(model), self._calibration(model)) if format.name == "q4_k_m" else None

        def write_gguf(folder: Path) -> None:
            folder.mkdir()
            first = folder / ("whole.gguf" if squares else _GGUF)
            gguf_file.write(first, rounded, tokenizer, stopping.stops(model), format.name, self.origin.in_gguf())
            if squares:
                gguf_file.requantize(first, folder / _GGUF, format.name, model, squares)
                first.unlink()

        dtype = torch.float16 if format.name == "fp16" else torch.bfloat16
        if format.is_gguf:
            return write_gguf
        return lambda folder: compressed.write(folder, rounded, dtype, companion_files(model, tokenizer))

    def _calibration(self, model: Any) -> Calibration:
        architecture = Architecture.of(model.config.to_dict(), model)
        shape = architecture.shape
        width = shape.intermediate_size * shape.num_experts // architecture.experts_per_token
        tokens = min(max(_FEWEST_TOKENS, _TOKENS_PER_NEURON * width), 64 * shape.hidden_size)
        calibration = self.data.calibration(math.ceil(tokens / self.job.config.max_seq_len))
        held = (
            tokens
            * (_HIDDEN_STATES_HELD * shape.hidden_size + shape.intermediate_size)
            * self.frozen.compute_dtype.itemsize
        )
        return calibration if held <= _MOST_HELD else replace(calibration, place=self.scratch)

    def files_beside(self, name: str | Path, format: Format, export: Export, destination: Path) -> dict[Path, str]:
        """Return the model card, and a GGUF's Modelfile, by their paths."""
        figures = {"Size": machine.mebibytes(export.bytes or 0), "Parameters": f"{export.parameters:,}"}
        if export.loss:
            figures["Held-out loss"] = f"{mean(export.loss):.3f}"
            figures["Bits a byte"] = f"{mean(export.bits_per_byte or {'': math.nan}):.3f}"
        if export.kl is not None:
            figures[f"KL divergence from {self.compared_with}"] = f"{export.kl:.3f}"
            figures["Same top token as that"] = f"{export.agreement:.1%}"
        figures |= {label.capitalize(): cell for label, cell in answers.figures(export.model_dump()).items()}
        has_chats = bool(self.data.tokenizer.chat_template)
        here = Path(destination.name if format.is_gguf else ".")
        text = card.text(self.origin, format, format.command(str(here), has_chats), figures)
        if not format.is_gguf:
            return {destination / "README.md": text}
        stops = stopping.stops(self.frozen.load(name, self.frozen.offloaded))
        modelfile = ollama.modelfile(destination.name, self.data.tokenizer, stops)
        return {destination.with_suffix(".README.md"): text, destination.with_suffix(".Modelfile"): modelfile}


def bytes_of(export: Path) -> int:
    paths = list(export.iterdir()) if export.is_dir() else [export]
    return sum(path.stat().st_size for path in paths if path.name != checksums.NAME)


def hand_over(folder: Path, format: Format, destination: Path, beside: dict[Path, str]) -> None:
    """Put an export in its place, last of all, so that it is there only with all its files. The work keeps its own."""
    with files.atomic(destination) as scratch:
        if format.is_gguf:
            files.link_or_copy(folder / _GGUF, scratch)
        else:
            copy_model(folder, scratch)
        for path, text in beside.items():
            if path.is_file() and path.read_bytes() != text.encode():  # It may be the user's.
                files.set_aside(path)
            files.write_text(path if format.is_gguf else scratch / path.name, text)
        if not format.is_gguf:
            checksums.write(scratch)
