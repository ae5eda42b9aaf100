"""llm-foundry's `hf_checkpointer`, by way of our own checkpoints and export."""

import logging

import torch
from composer import Callback, Event, State
from composer.loggers import Logger
from composer.utils import create_interval_scheduler

from composer_ext.checkpoint.location import open_folder
from composer_ext.checkpoint.saver import SafeCheckpointSaver, save_now
from composer_ext.config.hf_checkpointer import Settings
from composer_ext.config.schema import Config
from composer_ext.export.checkpoints import export
from composer_ext.runs.folder import RunFolder, claimed
from composer_ext.runs.names import RESULT

log = logging.getLogger(__name__)


class HuggingFaceExports(Callback):
    """Put it after the saver. It exports from a checkpoint, which it has the saver write if the batch has none."""

    def __init__(self, config: Config, folder: RunFolder, saver: SafeCheckpointSaver, settings: Settings) -> None:
        self.config, self.folder, self.saver, self.settings = config, folder, saver, settings
        self.is_due = create_interval_scheduler(settings.save_interval, include_end_of_training=False)
        self.exported_batch: int | None = None

    def run_event(self, event: Event, state: State, logger: Logger) -> None:
        # Composer's own `1dur` needs a loader with a length, and the end is exported anyway.
        may_be_due = event in (Event.BATCH_CHECKPOINT, Event.EPOCH_CHECKPOINT) and self.settings.save_interval != "1dur"
        if may_be_due and self.is_due(state, event):
            save_now(self.saver, state, logger)
            self.export(state)

    def export(self, state: State) -> None:
        """Export the checkpoint of the present batch. The last one is exported after `fit`, even one with no work."""
        config, settings, batch = self.config, self.settings, int(state.timestamp.batch)
        if batch == self.exported_batch:
            return
        time = {unit: int(getattr(state.timestamp, unit)) for unit in ("epoch", "batch", "sample", "token")}
        name = settings.folder_name(config.run_name, time)
        storage = open_folder(settings.location(config.run_name), as_owner=True)
        if storage.root.resolve() == self.folder.root.resolve():  # There, huggingface/ is the result itself.
            folder, name = self.folder, f"{RESULT}-{name}"
        else:
            folder = RunFolder(storage.subfolder(RESULT), has_unchecked_models=False)
        checkpoint, dtype = self.folder.checkpoint_of(batch), getattr(torch, settings.precision)
        with claimed(folder.storage):
            folder.write_model(name, lambda path: export(checkpoint, path, config.model.adapters is not None, dtype))
        self.exported_batch = batch
        log.info("Exported %s/%s.", folder.location, name)
