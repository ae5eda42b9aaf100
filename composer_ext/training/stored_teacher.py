"""`distill.precompute`: run the teacher over the samples to come, and keep its last hidden states in its place.

With its output layer they give its logits exactly. A sample is found by a digest of its tokens, so the store serves
any number of ranks and any microbatch size.
"""

import functools
import itertools
import logging
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import xxhash
from composer import DataSpec, Time, TimeUnit
from torch import Tensor

from composer_ext import files
from composer_ext.data.batching.order import Stretch
from composer_ext.errors import CheckpointError, ConfigError
from composer_ext.loading.data import Data
from composer_ext.loading.frozen import FrozenModels
from composer_ext.loading.models import convert, read_model
from composer_ext.memory.head import logits_of
from composer_ext.memory.loss import Logits
from composer_ext.models.labels import IGNORE, next_tokens
from composer_ext.models.logits import Transform
from composer_ext.objectives.causal_lm import Batch, inputs_of
from composer_ext.parallel import collectives
from composer_ext.progress import reporting
from composer_ext.resumable.tensor_store import TensorStore
from composer_ext.runs import identity, names
from composer_ext.runs.folder import RunFolder

log = logging.getLogger(__name__)

_KEY = "distill.teacher"
# An entry is written when it is this large, or has taken this long.
_ENTRY_BYTES, _ENTRY_SECONDS = 1 << 26, 60
Batches = tuple[int, Iterator[list[Batch]]]  # Their number, and this rank's microbatches of each.


def _samples(batch: Batch) -> dict[int, tuple[str, Tensor]]:
    """Return, for each sample that has labels, its digest and the flattened positions that predict them."""
    ids, labels = batch["input_ids"].cpu(), next_tokens(batch["labels"].cpu())
    starts = batch["by_example"][:, 0].tolist() if "by_example" in batch else range(0, ids.numel(), ids.shape[1])
    samples = {}
    for start, stop in itertools.pairwise([*starts, ids.numel()]):
        positions = (labels[start:stop] != IGNORE).nonzero()[:, 0]
        if len(positions):
            seen = torch.cat([ids.flatten()[start : start + positions[-1] + 1], torch.tensor([IGNORE]), positions])
            samples[start] = xxhash.xxh3_128_hexdigest(seen.numpy().tobytes()), start + positions
    return samples


class StoredTeacher:
    """All ranks must build this. Each stores and checks the samples that it will train on."""

    def __init__(
        self, frozen: FrozenModels, folder: RunFolder, started_with: Mapping[str, Any], batches: Batches
    ) -> None:
        self.frozen, self.folder, self.name = frozen, folder, str(frozen.job.config.teacher)
        made_from = [started_with.get(key) for key in (_KEY, identity.TEACHER_FILES)]
        made_from += [frozen.runtime.precision, str(frozen.compute_dtype)]
        self.entries = TensorStore(folder.root / names.TEACHER, made_from)
        folder.on_each_disk(self.entries.remove_stale)
        self._entry_of: dict[str, str] = {}  # By digest.
        self._waiting: dict[str, Tensor] = {}
        self.seconds = 0.0  # That the teacher ran for.
        self._fill(*batches)
        frozen.release()
        self._head = self._load_head()

    def __call__(self, batch: Batch) -> Logits:
        assert self._head.weight is not None
        hidden = None
        for digest, positions in _samples(batch).values():
            if digest not in self._entry_of:
                raise CheckpointError("distill.precompute: a sample is not in the store. Run the same command again.")
            states = self.entries.tensor(self._entry_of[digest], digest)
            if hidden is None:
                hidden = states.new_zeros(batch["input_ids"].numel(), states.shape[1])
            hidden[positions] = states
        if hidden is None:
            hidden = torch.zeros(batch["input_ids"].numel(), self._head.weight.shape[1])
        return self._head._replace(hidden=hidden.to(self._head.weight.device))

    def remove(self) -> None:
        self.folder.on_each_disk(lambda: files.remove(self.entries.root))

    def _load_head(self) -> Logits:
        model = read_model(self.frozen.job, self.name, _KEY).requires_grad_(False)
        head = model.get_output_embeddings()
        convert(head.parameters(), self.frozen.runtime.device, self.frozen.compute_dtype)
        return Logits(torch.empty(0), head.weight, head.bias, Transform.of(model.config))

    def _fill(self, count: int, batches: Iterator[list[Batch]]) -> None:
        listed = defaultdict(list)
        for entry, digests in self.entries.listing().items():
            for digest in digests:
                listed[digest].append(entry)
        is_whole = functools.cache(self.entries.__contains__)
        log.info("Storing the teacher's states for %d batches.", count)
        written = time.monotonic()
        for _, microbatches in zip(reporting("running the teacher", range(count)), batches, strict=True):
            for microbatch in microbatches:
                samples = _samples(microbatch)
                for digest, _ in samples.values():
                    if digest not in self._entry_of and (whole := next(filter(is_whole, listed[digest]), None)):
                        self._entry_of[digest] = whole
                missing = {start: each for start, each in samples.items() if each[0] not in self._entry_of}
                if any(collectives.gather(bool(missing))):  # A sharded teacher needs every rank.
                    self._compute(microbatch, missing)
            is_large = sum(states.nbytes for states in self._waiting.values()) >= _ENTRY_BYTES
            if is_large or time.monotonic() - written > _ENTRY_SECONDS:
                self._write()
                written = time.monotonic()
        collectives.together(self._write)

    @torch.no_grad()
    def _compute(self, microbatch: Batch, samples: dict[int, tuple[str, Tensor]]) -> None:
        runtime, model = self.frozen.runtime, self.frozen.load(self.name, key=_KEY)
        started = time.monotonic()
        with runtime.autocast():
            logits = logits_of(model, inputs_of(model, runtime.composer_device.batch_to_device(dict(microbatch))))
        if logits.weight is None:
            raise ConfigError("distill.precompute: this teacher's last hidden states cannot be read. Set it to false.")
        hidden = logits.hidden.cpu()
        self._waiting.update({digest: hidden[positions] for digest, positions in samples.values()})
        self.seconds += time.monotonic() - started

    def _write(self) -> None:
        if self._waiting:
            entry = f"{collectives.rank()}-{files.fingerprint(sorted(self._waiting))}"
            self.entries[entry] = self._waiting
            self._entry_of.update(dict.fromkeys(self._waiting, entry))
            self._waiting = {}


def batches_of(data: Data, stretches: Sequence[Stretch], microbatch_size: int) -> Batches:
    specs = [(data.training(microbatch_size, seed), numbers) for seed, numbers in stretches]
    batches = (
        spec.split_batch(batch, microbatch_size)
        for spec, numbers in specs
        for batch in itertools.islice(_endless(spec), numbers.start, numbers.stop)
    )
    return sum(len(stretch.batches) for stretch in stretches), batches


def _endless(spec: DataSpec) -> Iterator[Batch]:
    return itertools.chain.from_iterable(itertools.repeat(spec.dataloader))


def batches_in_run(data: Data, microbatch_size: int) -> int:
    config, spec = data.config, data.training(microbatch_size, seed=data.config.seed)
    duration = Time.from_timestring(config.max_duration)
    if duration.unit == TimeUnit.TOKEN:
        counts = (spec.get_num_tokens_in_batch(batch) for batch in _endless(spec))
        totals = itertools.accumulate(sum(collectives.gather(count)) for count in counts)
        return next(number for number, total in enumerate(totals, 1) if total >= duration.value)
    if duration.unit == TimeUnit.EPOCH:
        return int(duration.value * len(spec.dataloader))
    return math.ceil(duration.value / (config.global_train_batch_size if duration.unit == TimeUnit.SAMPLE else 1))
