"""What the steps of a run share: its config, hardware, data, folder and summary."""

import functools
import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from composer.utils import dist
from omegaconf import OmegaConf
from transformers import PreTrainedModel

from composer_ext import files
from composer_ext.checkpoint import reader
from composer_ext.checkpoint.export import export
from composer_ext.checkpoint.folder import Folder
from composer_ext.checkpoint.location import open_folder
from composer_ext.config.checks import Job
from composer_ext.errors import ConfigError
from composer_ext.models import hub, lora
from composer_ext.parallel import collectives
from composer_ext.recipes import evaluation, record
from composer_ext.recipes.data import Data
from composer_ext.recipes.plan import Plan
from composer_ext.recipes.runtime import Runtime, convert, load_model
from composer_ext.report import history
from composer_ext.tensors import pages
from composer_ext.tensors.dtypes import DTYPES
from composer_ext.tensors.streaming import LazyTensor, write_weights

log = logging.getLogger(__name__)

CUT, RESULT, ADAPTER = "cut", "huggingface", "adapter"


class Stage:
    def __init__(self, job: Job, runtime: Runtime, folder: Folder) -> None:
        self.job, self.config, self.runtime, self.folder = job, job.config, runtime, folder
        self._given, self.data = job.config, Data(job)
        if any(theirs != self.data.identity() for theirs in collectives.gather(self.data.identity())):
            raise ConfigError(
                "data_local: the machines read different data. Give each the same files, or share a folder."
            )
        self.summary = collectives.on_first_rank(self._open)
        self._frozen: dict[str, PreTrainedModel] = {}
        self.resumed = "world_size" in self.summary  # A run with no work to keep starts its summary anew.

    def adopt(self, plan: Plan) -> None:
        self.plan, self.job, self.config = plan, plan.job, plan.job.config

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.config.model.master_weights_dtype]

    @property
    def scratch(self) -> Path:
        return Path(self.config.memory.offload_folder or self.folder.root).expanduser()

    def round_folder(self, number: int) -> Folder:
        return open_folder(f"{self.folder.location.rstrip('/')}/round-{number}")

    def _open(self) -> dict[str, Any]:
        identity = {**record.identity(self.config), "data_local": self.data.identity()}
        summary = record.read(self.folder.pull(record.NAME))
        checkpoints = self.folder.checkpoints()
        if summary is not None and "rounds" in summary:
            checkpoints.append("rounds of self-play")
        if checkpoints and not self.config.autoresume:
            raise ConfigError(
                f"autoresume: it is false, but {self.folder.location} holds {checkpoints[0]}.\n"
                "Set autoresume=true to go on from it, or choose another save_folder."
            )
        if summary is None and (checkpoints or self.folder.has(RESULT)):
            raise ConfigError(
                f"save_folder: {self.folder.location} holds a model but no {record.NAME}, so it is another run's.\n"
                "Choose another folder. To start from one of its checkpoints, name that in load_path."
            )
        if summary is not None and (checkpoints or record.holds_work(summary)):
            record.refuse_changes(summary, identity, self.folder.location)
            self.folder.pull(history.METRICS)
            return summary
        return {"version": record.VERSION, "identity": identity, "models": {}}

    def note(self, **entries: Any) -> None:
        """Add to the summary and write it."""
        self.summary.update(entries)

        def write() -> None:
            files.write_json(self.folder.root / record.NAME, self.summary)
            self.folder.push(record.NAME)

        collectives.on_first_rank(write)

    def note_model(self, name: str, parameters: int, loss: dict[str, float], **_: Any) -> None:
        self.note(models={**self.summary["models"], name: {"parameters": parameters, "loss": loss}})

    def write_config(self) -> None:
        """The budget's choice is only a comment, so that the file resumes the run on another machine too."""

        def write() -> None:
            text, chosen = (
                OmegaConf.to_yaml(self._given.model_dump(mode="json", exclude={"variables"})),
                self.plan.arguments(),
            )
            files.write_text(
                self.folder.root / "config.yaml", f"# The memory plan added: {' '.join(chosen)}\n" * bool(chosen) + text
            )
            self.folder.push("config.yaml")

        collectives.on_first_rank(write)

    def note_start(self) -> None:
        if self.config.has_examples:
            counts = self.data.example_counts()
            log.log(
                logging.WARNING if counts["truncated"] or counts["dropped"] else logging.INFO,
                "Of %d examples, %d were truncated to max_seq_len, and %d dropped for having no answer within it.",
                *counts.values(),
            )
            self.note(examples=counts)
        if self.job.source is not None:
            self.summary["source_shape"] = asdict(self.job.source.shape)
        changes = [str(change) for change in self.job.fsdp.changes]
        self.note(
            running=True,
            proportions=self.data.order.initial if self.data.order else {},
            world_size=collectives.world_size(),
            device=self.runtime.device.type,
            precision=self.runtime.precision,
            fsdp={"config": self.job.fsdp.config, "changes": changes},
        )

    @functools.cached_property
    def held_out(self) -> dict[str, Any]:
        return self.data.held_out()

    def frozen(self, name: str | Path, key: str = hub.MODEL_KEY, like_training: bool = False) -> PreTrainedModel:
        """Return a model to run forward, sharded if the run is, or `like_training`. Only the latest one is kept."""
        if str(name) not in self._frozen:
            self.release_frozen()
            runtime, options = self.runtime, self.config.model
            self._frozen[str(name)] = (
                runtime.load_like_training(name, options, bool(self.job.fsdp_config))
                if like_training
                else runtime.load_frozen(name, options, self.job.sharded, key)
            )
        return self._frozen[str(name)]

    def release_frozen(self) -> None:
        if self._frozen:
            self._frozen.clear()
            gc.collect()
            pages.trim_heap()

    def measure(self, name: str | Path, key: str = hub.MODEL_KEY) -> dict[str, Any]:
        model = self.frozen(name, key)
        return evaluation.measure(model, self.held_out, self.runtime, self.config.eval_subset_num_batches)

    def write_model(self, name: str, model: PreTrainedModel, dtype: torch.dtype) -> None:
        """Add a Hugging Face folder to the run. Call it on rank 0 only."""
        self._write_model(self.folder.root / name, model, dtype)
        self.folder.push(name)

    def _write_model(self, path: Path, model: PreTrainedModel, dtype: torch.dtype) -> None:
        tied = set(dict(model.named_parameters(remove_duplicate=False))) - set(dict(model.named_parameters()))
        weights = {
            name: LazyTensor.of(tensor, dtype if tensor.is_floating_point() else None)
            for name, tensor in model.state_dict().items()
            if name not in tied
        }
        with files.atomic(path) as folder:
            folder.mkdir()
            write_weights(folder, weights)
            model.config.torch_dtype = dtype
            hub.with_default_attention(model.config).save_pretrained(folder)
            model.generation_config.to_json_file(folder / "generation_config.json")
            self.data.tokenizer.save_pretrained(folder)

    @contextmanager
    def trainable(self, name: str | Path) -> Iterator[PreTrainedModel]:
        """Yield the model to train, for FSDP to wrap before this closes.

        Weights in another dtype are converted as they load, whole, on every rank. So a sharded run converts them
        once, to a file from which each rank copies only its shard.
        """
        options, copy = self.config.model, self.folder.root / ".converted"
        stored, dtype = load_model(name, options), self.dtype
        if not self.job.sharded or options.trust_remote_code or stored.dtype == dtype:
            yield self._prepared(stored)
            return
        writes = (dist.get_local_rank() if self.folder.is_remote else collectives.rank()) == 0
        collectives.together(lambda: self._write_model(copy, stored, dtype) if writes else None)
        stored.to("meta")  # Unmaps the files.
        model = load_model(copy, options)
        model.name_or_path = stored.name_or_path  # An adapter names its base.
        yield self._prepared(model)
        collectives.gather(None)
        if writes:
            files.remove(copy)

    def _prepared(self, model: PreTrainedModel) -> PreTrainedModel:
        convert(model.parameters(), torch.device("cpu") if self.job.fsdp_config else self.runtime.device, self.dtype)
        model.config.torch_dtype = self.dtype
        if adapters := self.config.model.adapters:
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(self.config.seed)  # The same on every rank.
                lora.inject(model, adapters)
        return model.train()

    def export(self, folder: Folder, name: str = RESULT, adapter: bool = False) -> Path:
        """Write the newest checkpoint in `folder` as a Hugging Face folder beside it."""
        checkpoint = reader.newest_good(folder)[0]
        assert checkpoint is not None
        collectives.on_first_rank(lambda: export(checkpoint, folder.root / name, adapter))
        if not name.startswith("."):
            collectives.on_first_rank(lambda: folder.push(name))
        return folder.root / name

    def fetch(self, name: str) -> Path:
        return reader.pull(self.folder, name)
