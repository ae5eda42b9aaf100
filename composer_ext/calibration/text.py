"""Sample text, in batches that the ranks divide."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from composer_ext.calibration.activations import ActivationCache, Place
from composer_ext.errors import DataError
from composer_ext.models.decoder import OutputHead
from composer_ext.models.labels import IGNORE, next_tokens
from composer_ext.parallel import collectives
from composer_ext.progress import reporting_part
from composer_ext.tensors.grids import Grid

BATCH_TOKENS = 1024
ROWS_OF_LOGITS = 128  # At once.


class Batch(NamedTuple):
    """Rows that are padded on the right, where a causal model cannot see it. All three are [rows, length]."""

    ids: Tensor
    present: Tensor  # 1.0 for a token, and 0.0 for padding.
    labels: Tensor  # The token that follows, if it counts in the loss.

    @classmethod
    def of_text(cls, ids: Tensor) -> "Batch":
        return cls(ids, torch.ones(ids.shape), next_tokens(ids).view_as(ids))

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(tensor.to(device, non_blocking=tensor.is_cpu) for tensor in self))

    def judged(self, share: float) -> "Batch":
        """As `Calibration.judged`, but it is the last of the labelled tokens that are set aside."""
        labels_so_far = (self.labels != IGNORE).flatten().cumsum(0).view_as(self.labels)
        is_fitted = labels_so_far <= int((1 - share) * int(labels_so_far.max()))
        return Batch(self.ids, self.present * is_fitted, self.labels.masked_fill(is_fitted, IGNORE))

    def as_padding(self) -> "Batch":
        ids = self.ids[:1]
        return Batch(ids, torch.zeros(ids.shape), torch.full_like(ids, IGNORE))


@dataclass(frozen=True)
class Calibration:
    """Its batches do not depend on the number of ranks, so that no result does either."""

    batches: list[Batch]
    shared: bool  # Whether the ranks divide the batches between them.
    place: Place = "device"  # Of the activations that wait for their turn.
    grid: Grid | None = None  # What the result will be rounded to, if a search is to allow for that.

    @classmethod
    def of(cls, samples: Tensor | Iterable[Tensor | Mapping[str, Tensor]], shared: bool = False) -> "Calibration":
        """Take batches of token ids, alone or as `input_ids`, and pack them into full rows without padding."""
        runs, length = [], 0
        batches = [samples] if isinstance(samples, Tensor | Mapping) else samples
        for sample in batches:
            ids = sample if isinstance(sample, Tensor) else sample["input_ids"]
            mask = None if isinstance(sample, Tensor) else sample.get("attention_mask")
            runs.append((ids if mask is None else ids[mask.bool()]).flatten().cpu())
            length = max(length, ids.shape[-1])
        tokens = torch.cat(runs) if runs else torch.empty(0)
        length = min(length, len(tokens))
        if length < 2:
            raise DataError("calibration: it needs sequences of at least two tokens.")
        rows = tokens[: len(tokens) // length * length].view(-1, length).long()
        return cls([Batch.of_text(ids) for ids in rows.split(max(1, BATCH_TOKENS // length))], shared)

    @classmethod
    def of_examples(cls, examples: Sequence[tuple[Tensor, Tensor]], shared: bool = False) -> "Calibration":
        """Take each example's ids, and which of them are answers. It gets a row of its own, among others as long."""
        groups: list[list[int]] = []
        for number in sorted(range(len(examples)), key=lambda number: -len(examples[number][0])):
            if not groups or (len(groups[-1]) + 1) * len(examples[groups[-1][0]][0]) > BATCH_TOKENS:
                groups.append([])
            groups[-1].append(number)
        batches = []
        for group in sorted(groups, key=lambda group: group[0]):  # So that the first few are of any length.
            rows = [examples[number] for number in group]
            ids, is_answer = (pad_sequence(list(column), batch_first=True) for column in zip(*rows, strict=True))
            present = pad_sequence([torch.ones(len(row)) for row, _ in rows], batch_first=True)
            batches.append(Batch(ids, present, next_tokens(ids.where(is_answer, IGNORE)).view_as(ids)))
        return cls(batches, shared)

    @property
    def tokens(self) -> int:
        return sum(int(batch.present.sum()) for batch in self.batches)

    @property
    def labelled_tokens(self) -> int:
        return sum(int((batch.labels != IGNORE).sum()) for batch in self.batches)

    def judged(self, share: float) -> "Calibration":
        """Set the first batches aside to judge by: nothing is fitted to them, and the others lose their labels."""
        if len(self.batches) == 1:
            return replace(self, batches=[self.batches[0].judged(max(share, 1 / 4))])
        judging = max(1, round(share * len(self.batches)))
        return replace(
            self,
            batches=[batch._replace(present=torch.zeros_like(batch.present)) for batch in self.batches[:judging]]
            + [batch._replace(labels=torch.full_like(batch.labels, IGNORE)) for batch in self.batches[judging:]],
        )

    def on_this_rank(self, device: torch.device) -> list[Batch]:
        """A rank that would have no batch gets one of padding."""
        rank, ranks = (collectives.rank(), collectives.world_size()) if self.shared else (0, 1)
        return [batch.to(device) for batch in self.batches[rank::ranks] or [self.batches[0].as_padding()]]

    def places(self, device: torch.device) -> list[Tensor]:
        """Return the flattened positions of the tokens to fit to, in each of this rank's batches.

        They are where the activations wait, so that picking rows never waits for the `device`.
        """
        found = (batch.present.flatten().nonzero()[:, 0] for batch in self.on_this_rank(torch.device("cpu")))
        return [places.to(device, non_blocking=True) if self.place == "device" else places for places in found]

    def hold(self, batches: Iterable[Tensor] = ()) -> ActivationCache:
        """Keep one tensor for each of this rank's batches."""
        tokens = [batch.ids.numel() for batch in self.on_this_rank(torch.device("cpu"))]
        held = ActivationCache(self.place, tokens)
        for batch in reporting_part("running a layer", batches, len(tokens)):
            held.append(batch)
        return held

    def up_to_last_label(self, states: ActivationCache) -> ActivationCache:
        """Leave out the batches that only a fit needs."""
        batches = self.on_this_rank(torch.device("cpu"))
        last = max((number for number, batch in enumerate(batches) if (batch.labels != IGNORE).any()), default=0)
        return self.hold(states[number] for number in range(last + 1))

    def mean_loss(self, output: OutputHead, states: ActivationCache) -> float:
        """Return the next-token loss, from the last hidden states."""
        return self._mean(F.cross_entropy(*rows, reduction="sum") for rows in self._logits(output, states))

    def mean_divergence(
        self, output: OutputHead, states: ActivationCache, source_output: OutputHead, source_states: ActivationCache
    ) -> float:
        """Return the KL divergence from the source, likewise."""
        pairs = zip(self._logits(output, states), self._logits(source_output, source_states), strict=True)
        return self._mean(
            F.kl_div(logits.log_softmax(-1), source_logits.log_softmax(-1), reduction="sum", log_target=True)
            for (logits, _), (source_logits, _) in pairs
        )

    def _logits(self, output: OutputHead, states: ActivationCache) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield those of the labelled tokens with their labels, a few rows at a time."""
        for number, batch in enumerate(self.on_this_rank(torch.device("cpu"))):
            labelled = (batch.labels.flatten() != IGNORE).nonzero()[:, 0]
            if len(labelled):
                labels = batch.labels.flatten()[labelled].to(states.device, non_blocking=True)
                hidden = output.final_norm(states[number]).flatten(0, 1)[labelled.to(states.device, non_blocking=True)]
                for rows, wanted in zip(hidden.split(ROWS_OF_LOGITS), labels.split(ROWS_OF_LOGITS), strict=True):
                    yield output.transform(output.head(rows)).float(), wanted

    def _mean(self, sums: Iterable[Tensor]) -> float:
        total = torch.tensor(float(sum(each.double() for each in sums)), dtype=torch.float64)
        return float(self.total(total)) / self.labelled_tokens

    def total(self, tensor: Tensor) -> Tensor:
        return collectives.sum_over_ranks(tensor) if self.shared else tensor

    @property
    def leads(self) -> bool:
        """Whether this rank does the work that one can do for all."""
        return not self.shared or collectives.rank() == 0

    def from_leader(self, tensor: Tensor) -> Tensor:
        return collectives.broadcast(tensor) if self.shared else tensor
