"""A run's `save_folder`, apart from its checkpoints: the record, the config, and Hugging Face folders."""

import json
from pathlib import Path

import torch
from omegaconf import OmegaConf
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from composer_ext import files
from composer_ext.checkpoint import reader
from composer_ext.checkpoint.export import export
from composer_ext.checkpoint.folder import Folder
from composer_ext.checkpoint.location import open_folder
from composer_ext.config.schema import Config
from composer_ext.errors import ConfigError
from composer_ext.models.saving import save_model
from composer_ext.parallel import collectives
from composer_ext.training import record
from composer_ext.training.names import CONFIG, RESULT
from composer_ext.training.record import RunRecord


class RunFolder:
    """Unless a method says otherwise, all ranks must call it, and rank 0 does the writing."""

    def __init__(self, storage: Folder) -> None:
        self.storage = storage
        self.root, self.location = storage.root, storage.location

    def of_round(self, number: int) -> "RunFolder":
        return RunFolder(open_folder(f"{self.location.rstrip('/')}/round-{number}"))

    def scratch(self, config: Config) -> Path:
        """Return where `memory.offload=disk` keeps its files."""
        return Path(config.memory.offload_folder or self.root).expanduser()

    def has(self, name: str) -> bool:
        return collectives.on_first_rank(lambda: self.storage.has(name))

    def checkpoints(self) -> list[str]:
        return collectives.on_first_rank(self.storage.checkpoints)

    def fetch(self, name: str) -> Path:
        """Return the path of a file or folder on this machine, downloading it if the run is in an object store."""
        return reader.pull(self.storage, name)

    def record_to_resume(self, autoresume: bool) -> RunRecord | None:
        """Return the record of an earlier start, if that left any work to keep."""
        earlier = collectives.on_first_rank(lambda: RunRecord.read(self.storage.pull(record.NAME)))
        trained = self.checkpoints()
        if earlier is not None and earlier.rounds is not None:
            trained.append("rounds of self-play")
        if trained and not autoresume:
            raise ConfigError(
                f"autoresume: it is false, but {self.location} holds {trained[0]}.\n"
                "Set autoresume=true to go on from it, or choose another save_folder."
            )
        if earlier is None and (trained or self.has(RESULT)):
            raise ConfigError(
                f"save_folder: {self.location} holds a model but no {record.NAME}, so it is another run's.\n"
                "Choose another folder. To start from one of its checkpoints, name that in load_path."
            )
        return earlier if earlier is not None and (trained or earlier.holds_work) else None

    def write_record(self, run_record: RunRecord) -> None:
        self._write_text(record.NAME, json.dumps(run_record.as_json(), indent=2) + "\n")

    def write_config(self, given: Config, added: list[str]) -> None:
        """What the memory plan `added` is only a comment, so that the file resumes the run on another machine too."""
        text = OmegaConf.to_yaml(given.model_dump(mode="json", exclude={"variables"}))
        if added:
            text = f"# The memory plan added: {' '.join(added)}\n{text}"
        self._write_text(CONFIG, text)

    def _write_text(self, name: str, text: str) -> None:
        def write() -> None:
            files.write_text(self.root / name, text)
            self.storage.push(name)

        collectives.on_first_rank(write)

    def write_model(
        self, name: str, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, dtype: torch.dtype
    ) -> None:
        """Call this on rank 0 only."""
        save_model(self.root / name, model, tokenizer, dtype)
        self.storage.push(name)

    def export(self, name: str = RESULT, adapter: bool = False, publish: bool = True) -> Path:
        """Write the newest checkpoint as a Hugging Face folder. Unless told to `publish`, keep it on this machine."""
        checkpoint, _ = reader.newest_good(self.storage)
        assert checkpoint is not None
        collectives.on_first_rank(lambda: export(checkpoint, self.root / name, adapter))
        if publish:
            collectives.on_first_rank(lambda: self.storage.push(name))
        return self.root / name
