"""The callback that connects saving and loading to Composer's events."""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from composer import Event, State, Time
from composer.callbacks import CheckpointSaver
from composer.loggers import Logger
from composer.utils import ObjectStore, format_name_with_dist, reproducibility
from composer.utils.checkpoint import glob_filter

from composer_ext import files, machine
from composer_ext.checkpoint import reader, signals, snapshot
from composer_ext.checkpoint.deadline import Deadline
from composer_ext.checkpoint.folder import Folder, batch_of
from composer_ext.checkpoint.location import open_folder
from composer_ext.checkpoint.restore import restore
from composer_ext.checkpoint.writer import Writer
from composer_ext.errors import CheckpointError, ConfigError, suggest
from composer_ext.parallel import collectives, compat, layout, shim
from composer_ext.parallel.fsdp_keys import FORMATS
from composer_ext.tensors import heap
from composer_ext.tensors.threads import in_background

log = logging.getLogger(__name__)


class SafeCheckpointSaver(CheckpointSaver):
    """Saves crash-safe checkpoints in the background, and lets its Trainer load any checkpoint under any sharding.

    Put it in `callbacks` in place of the Trainer's `save_*` arguments. `autoresume` and `load_path` work as usual.

    Args:
        folder: A path or an object store's URI. It may contain `{run_name}`.
        save_interval: As for Composer's `CheckpointSaver`. The end of training is always saved.
        format: `full`, `sharded` or `local`: the first to try. By default, the one that the FSDP config asks for.
        num_checkpoints_to_keep: How many of the newest to keep, or -1 for all.
        asynchronous: Whether to write in the background, from a copy in host memory, when that copy fits.
    """

    def __init__(
        self,
        folder: str | Path | Folder = "{run_name}/checkpoints",
        save_interval: Time | str | int | Callable[[State, Event], bool] = "1ep",
        *,
        format: str | None = None,
        num_checkpoints_to_keep: int = -1,
        asynchronous: bool = True,
    ) -> None:
        if format is not None and format not in FORMATS:
            raise ConfigError(f"format: {format!r} is not known. {suggest(format, FORMATS)}")
        if num_checkpoints_to_keep < 1 and num_checkpoints_to_keep != -1:
            raise ConfigError(f"num_checkpoints_to_keep: {num_checkpoints_to_keep} keeps none. Use -1 to keep all.")
        super().__init__(save_interval=save_interval, num_checkpoints_to_keep=num_checkpoints_to_keep)
        self.folder = folder.location if isinstance(folder, Folder) else str(folder)
        self._given_folder = folder
        self._format = format
        self._asynchronous = asynchronous
        self._patches = ExitStack()
        self._claimed = self._fitting = False
        self._overdue = False  # A save was put off, because the one before it still waits for an object store.
        self._before_save: Callable[[State], None] = lambda state: None
        self._stop = signals.StopRequest()
        self._copy = snapshot.HostCopy()
        self._keeps_copy = True
        self._pending: Future[str] | None = None
        self._integrations: dict[str, Any] | None = None
        self._resumed_from: Path | None = None
        self._passed_over: list[str] = []
        self._random_states: Any = None

    def init(self, state: State, logger: Logger) -> None:
        if isinstance(self._given_folder, Folder):
            self._store = self._given_folder
        else:
            self._store = open_folder(format_name_with_dist(str(self._given_folder), state.run_name), as_owner=True)
        fsdp = vars(state.fsdp_config) if state.fsdp_config else {}
        formats = _formats_to_try(self._format or shim.save_format(fsdp), fsdp.get("fallback"))
        if fsdp.get("offload_to_cpu") is False:
            self._asynchronous = False
        self._writer = Writer(self._store, formats, self.num_checkpoints_to_keep)
        for channel in ("main", snapshot.CHANNEL, snapshot.TRANSFER_CHANNEL):  # Before a second thread asks for one.
            collectives.host_group(channel)
        self._claim_folder()
        if state.fsdp_config is not None:
            self._patches.enter_context(compat.fsdp_wrapping(on_cpu=state.device.name == "cpu"))

    def before_load(self, state: State, logger: Logger) -> None:
        if state.load_monolith_rank0_only:  # Composer put off wrapping, but shards are loaded in place.
            compat.wrap_with_fsdp(state)
        self._patches.close()
        self._patches.enter_context(compat.checkpoint_loading(state, self._find_latest, self._load))

    def after_load(self, state: State, logger: Logger) -> None:
        self._patches.close()

    def fit_start(self, state: State, logger: Logger) -> None:
        self._claim_folder()
        with self._release_on_error():
            self._refuse_to_overwrite(int(state.timestamp.batch))
            self._writer.trial(snapshot.take(state, {}), _expected_bytes(state))
        self._deadline = Deadline(_expected_bytes(state))
        self._stop.listen()
        self._fitting = True

    def before_dataloader(self, state: State, logger: Logger) -> None:
        # Composer restores random state while it skips batches, which it does not do for a data set with state.
        if self._random_states and "train" in state.dataset_resumption and state.timestamp.batch_in_epoch > 0:
            reproducibility.load_rng_state(self._random_states)
        self._random_states = None

    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        failed = self._pending is not None and self._pending.done() and self._pending.exception() is not None
        is_late = self._deadline.is_near(self._writer.longest_save)
        # Once a step, so among GPUs and not over the hosts' slower network.
        device = compat.torch_device(state.device) if collectives.world_size() > 1 else None
        signalled, late, failed = _on_any_rank(self._stop.made, is_late, failed, device=device)
        with self._release_on_error():
            if failed:
                self.wait()  # Raises the save's error.
            if signalled or late:
                self._save_last(state, logger)
                cause = "by a signal" if signalled else "ahead of the job's time limit"
                log.warning("Stopped %s after saving batch %d.", cause, int(state.timestamp.batch))
                raise SystemExit(signals.EXIT_CODE)
            super().batch_checkpoint(state, logger)
            if self._overdue and self.last_checkpoint_batch != state.timestamp.batch:
                self._save_checkpoint(state, logger)
        if not self._keeps_copy and (self._pending is None or self._pending.done()):
            self._copy.buffers.clear()

    def fit_end(self, state: State, logger: Logger) -> None:
        with self._release_on_error():
            self._save_last(state, logger)
        self._release()

    def close(self, state: State, logger: Logger) -> None:
        try:
            self.wait()
        finally:
            self._release()

    def wait(self) -> None:
        """Return once the checkpoint being written is committed. If writing it failed, raise that error."""
        pending, self._pending = self._pending, None
        if pending is not None:
            self.saved_checkpoints.append(f"{self._store.location}/{pending.result()}")

    def _save_last(self, state: State, logger: Logger) -> None:
        """No training follows, so a copy in host memory would only add to the time."""
        self._fitting = False
        if self.last_checkpoint_batch != state.timestamp.batch:
            self._save_checkpoint(state, logger)
        self.wait()

    def _save_checkpoint(self, state: State, logger: Logger) -> None:
        started = time.perf_counter()
        self._overdue = not self._wait_unless_down()
        if self._overdue:
            return
        self._before_save(state)
        self.last_checkpoint_batch = state.timestamp.batch
        if self._integrations is None:
            self._integrations = compat.describe_integrations(state)
        taken = snapshot.take(state, self._integrations)
        # A stock Trainer that resumes from a sharded checkpoint insists on finding its own saver's state.
        taken.tree["state"]["callbacks"].setdefault(CheckpointSaver.__qualname__, self.state_dict())
        is_copied = self._asynchronous and self._fitting and self._try_copy_to_host(taken)
        epoch, batch = int(state.timestamp.epoch), int(state.timestamp.batch)
        self._writer.needs_snapshot = True
        save = partial(self._writer.save, taken, epoch, batch, self._passed_over)
        self._pending = in_background("checkpoint", compat.torch_device(state.device), save)
        if not is_copied:
            self._wait_unless_down()
        logger.log_metrics({"checkpoint/stall_seconds": time.perf_counter() - started})

    def _wait_unless_down(self) -> bool:
        """Wait for the pending save, and return True. If it only waits for an object store, let training go on."""
        while self._pending is not None and self._fitting and self._store.is_remote:
            busy, reading, down = _on_any_rank(
                not self._pending.done(), self._writer.needs_snapshot, self._store.is_down
            )
            if not busy:
                break
            if down and not reading:
                return False
            futures.wait([self._pending], timeout=0.1)
        self.wait()
        return True

    def _try_copy_to_host(self, taken: snapshot.Snapshot) -> bool:
        """If one rank has no room, none keeps a copy: the others would go on to a collective that it is not at."""
        copied = False
        growth = self._copy.growth(taken)
        if growth > 0:  # Or the copy would come on top of the memory that the step has freed.
            heap.trim()
        if growth <= machine.available_memory() // 2:  # The other half is for training.
            with suppress(RuntimeError, MemoryError):
                self._copy.detach(taken)
                copied = True
        [lacks_room] = _on_any_rank(not copied)
        if lacks_room:
            self._copy.buffers.clear()
            log.info("A copy of the state does not fit in host memory, so training waits for this save.")
        return not lacks_room

    def _find_latest(self) -> str | None:
        with self._release_on_error():
            self._resumed_from, self._passed_over = reader.newest_good(self._store)
        return None if self._resumed_from is None else str(self._resumed_from)

    def _load(
        self,
        path: str,
        state: State,
        logger: Logger,
        object_store: ObjectStore | None,
        load_weights_only: bool,
        strict_model_weights: bool,
        ignore_keys: list[str] | Callable[[dict[str, Any]], None] | None,
        **_: Any,
    ) -> Any:
        with self._release_on_error():
            found = self._resumed_from
            if found is None:
                location = object_store.get_uri(path) if object_store else path
                found = reader.locate(location.replace("{run_name}", state.run_name))
                reader.verify(found)

            def load() -> None:
                tree = reader.read(found, None if self._resumed_from is None else self._store)
                if ignore_keys:
                    remove_ignored = ignore_keys if callable(ignore_keys) else glob_filter(ignore_keys)
                    remove_ignored(tree)
                if "callbacks" in tree["state"]:
                    tree["state"]["callbacks"].setdefault(type(self).__qualname__, {})
                try:
                    self._random_states = restore(tree, state, logger, load_weights_only, strict_model_weights)
                except CheckpointError as error:
                    raise CheckpointError(f"{found} does not fit this run: {error}") from None

            collectives.together(load)
        log.info("Loaded %s, at batch %d.", found.name, int(state.timestamp.batch))
        if self._resumed_from is not None:
            self.last_checkpoint_batch = state.timestamp.batch
        if self._store.is_remote and self._resumed_from is not None:
            collectives.once_per_machine(lambda: files.remove(found), inputs=found)
        return self._random_states

    def _refuse_to_overwrite(self, batch: int) -> None:
        names = collectives.on_first_rank(self._store.checkpoints)
        ahead = [name for name in names if batch_of(name) > batch and name not in self._passed_over]
        if ahead:
            raise ConfigError(
                f"save_folder: {self._store.location} holds {ahead[0]}, which this run, at batch {batch}, would "
                "overwrite.\nSet autoresume to true to go on from it, or choose another folder."
            )

    def _claim_folder(self) -> None:
        if not self._claimed:
            collectives.on_first_rank(self._store.lock)
            self._claimed = True

    def _release(self) -> None:
        self._patches.close()
        self._stop.stop_listening()
        self._copy.buffers.clear()
        if self._claimed and collectives.rank() == 0:
            self._store.unlock()
        self._claimed = self._fitting = False

    @contextmanager
    def _release_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._release()
            raise


def check_before_saving(saver: SafeCheckpointSaver, check: Callable[[State], None]) -> None:
    """Have all ranks call `check` before each save. It stops the run by raising."""
    saver._before_save = check  # noqa: SLF001  For the recipes only.


def free_copy_between_saves(saver: SafeCheckpointSaver) -> None:
    """Each save then pays for new pages of memory, and the steps between saves have the room."""
    saver._keeps_copy = False  # noqa: SLF001  For the recipes only.


def save_now(saver: SafeCheckpointSaver, state: State, logger: Logger) -> None:
    """Return once the present batch has a checkpoint. All ranks must call this."""
    saver.wait()
    if saver.last_checkpoint_batch != state.timestamp.batch:
        saver._save_checkpoint(state, logger)  # noqa: SLF001  For the recipes only.
        saver.wait()


def _on_any_rank(*flags: bool, device: torch.device | None = None) -> list[bool]:
    counts = collectives.sum_over_ranks(torch.tensor(flags, dtype=torch.int, device=device))
    return [count > 0 for count in counts.tolist()]


def _formats_to_try(preferred: str, fallback: str | None) -> list[str]:
    later_formats = FORMATS[FORMATS.index(preferred) + 1 :]
    if fallback == "error":
        return [preferred]
    if fallback == "local" and preferred != "local":
        return [preferred, "local"]
    return [preferred, *later_formats]


def _expected_bytes(state: State) -> int:
    """Estimate a checkpoint's size before the optimizer has any state. Adam's two moments are the usual case."""
    moments = getattr(state.optimizers[0], "moments_per_weight", 2)
    total = 0
    for shard in layout.shards(state.model):
        weight_bytes = torch.Size(shard.shape).numel() * shard.parameter.dtype.itemsize
        total += weight_bytes
        if shard.parameter.requires_grad:
            total += moments * weight_bytes
    return total
