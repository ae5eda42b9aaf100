"""Next-token loss and distillation, computed from hidden states a few rows of logits at a time.

Shapes: N tokens, D hidden channels, V vocabulary entries.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from composer_ext.memory.compiling import Compiled
from composer_ext.models.labels import IGNORE
from composer_ext.models.logits import IDENTITY, Transform

LOGITS_AT_ONCE = {"cpu": 1 << 23, "cuda": 1 << 26}  # A GPU needs bigger chunks to stay busy.
_MORE_IF_COMPILED = 2  # It makes no copies in float32.


class Logits(NamedTuple):
    """Logits that have not been multiplied out: `transform(hidden @ weight.T + bias)`, or with no weight `hidden`."""

    hidden: Tensor  # [N, D]
    weight: Tensor | None = None  # [V, D]
    bias: Tensor | None = None  # [V]
    transform: Transform = IDENTITY
    # Under LoRA: what the trained rows of K tokens add to their outputs, and those tokens.
    added: Tensor | None = None  # [N, K]
    added_to: Tensor | None = None  # [K]

    def to(self, dtype: torch.dtype) -> "Logits":
        if self.weight is None:
            return self
        bias = None if self.bias is None else self.bias.to(dtype)
        return self._replace(hidden=self.hidden.to(dtype), weight=self.weight.to(dtype), bias=bias)

    @property
    def vocabulary(self) -> int:
        return self.hidden.shape[1] if self.weight is None else len(self.weight)

    def rows(self, rows: Tensor) -> Tensor:
        if self.weight is None:
            return self.hidden[rows]
        outputs = F.linear(self.hidden[rows], self.weight, self.bias)
        if self.added is not None and self.added_to is not None:
            outputs.index_add_(1, self.added_to, self.added[rows].to(outputs.dtype))
        return self.transform(outputs)


def token_loss(
    student: Logits,
    labels: Tensor,
    teacher: Logits | None = None,
    teacher_weight: float = 0.0,
    labelled: Tensor | None = None,
    temperature: float = 1.0,
    compiled: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return the sums over labelled tokens of the loss to train on, and of the plain cross-entropy.

    The loss is `(1 - teacher_weight) * cross-entropy + teacher_weight * KL(teacher, student)`. If their tables are
    padded to different sizes, both distributions in the KL are over the ids that they share. `labelled` lists the rows
    that have a label, and spares a GPU the search.

    The KL is of logits divided by `temperature`, and is multiplied by its square (Hinton et al., arXiv 1503.02531).
    """
    wants_gradient = torch.is_grad_enabled()
    if teacher is None:
        teacher_weight = 0.0
    rows = _labelled(labels, labelled)
    return _TokenLoss.apply(*student, labels, rows, teacher, teacher_weight, temperature, wants_gradient, compiled)


class _TokenLoss(torch.autograd.Function):
    """Takes each chunk's gradient while its logits exist, so that they are neither kept nor recomputed."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        transform: Transform,
        added: Tensor | None,
        added_to: Tensor | None,
        labels: Tensor,
        labelled: Tensor,
        teacher: Logits | None,
        teacher_weight: float,
        temperature: float,
        wants_gradient: bool,
        compiled: bool,
    ) -> tuple[Tensor, Tensor]:
        dtype = _compute_dtype(hidden)
        student = Logits(hidden, weight, bias, transform, added, added_to).to(dtype)
        if teacher is not None:
            teacher = teacher.to(dtype)
        needed = [wants_gradient and needs_grad for needs_grad in ctx.needs_input_grad]
        ctx.gradients = _zero_gradients((hidden, weight, bias, None, added), needed)
        totals = torch.zeros(2, device=hidden.device)
        with torch.autocast(hidden.device.type, enabled=False):
            for rows in chunks(student, labelled, _MORE_IF_COMPILED if compiled else 1):
                taught = None if teacher is None else teacher.rows(rows)
                settings = transform, teacher_weight, temperature, wants_gradient
                of_chunk = _compiled_of_chunk() if compiled and len(rows) > 1 else _of_chunk
                sums, d_logits = of_chunk(student.rows(rows), taught, labels[rows, None], *settings)
                totals += sums
                if d_logits is not None:
                    _add_gradients(ctx.gradients, student, rows, d_logits)
                del taught, d_logits  # Or they would still be in memory while the next chunk is computed.
        cross_entropy, divergence = totals
        loss = (1 - teacher_weight) * cross_entropy + teacher_weight * temperature**2 * divergence
        reported_cross_entropy = cross_entropy.clone()
        ctx.mark_non_differentiable(reported_cross_entropy)
        return loss, reported_cross_entropy

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if gradient is None else gradient.mul_(scale) for gradient in gradients), *[None] * 8


def _of_chunk(
    logits: Tensor,
    taught: Tensor | None,
    answers: Tensor,
    transform: Transform,
    teacher_weight: float,
    temperature: float,
    wants_gradient: bool,
) -> tuple[Tensor, Tensor | None]:
    """Return the summed cross-entropy and KL, and the loss's gradient by the output layer's outputs."""
    log_p = logits.log_softmax(-1, dtype=torch.float32)
    log_of_answers = log_p.gather(1, answers)
    divergence = log_p.new_zeros(())
    if taught is not None:
        shared = min(logits.shape[1], taught.shape[1])
        kl_is_of_p = shared == logits.shape[1] and temperature == 1
        log_q = _softened(taught[:, :shared], temperature)
        q = log_q.exp()
        log_soft_p = log_p if kl_is_of_p else _softened(log_p[:, :shared], temperature)
        divergence = log_q.sub_(log_soft_p).mul_(q).sum()
    sums = torch.stack([-log_of_answers.sum(), divergence])
    if not wants_gradient:
        return sums, None
    # The gradient is (1 - teacher_weight) * (p - one_hot) + teacher_weight * temperature * (soft_p - q).
    d_logits = log_p.exp_()
    if taught is not None:
        scale = teacher_weight * temperature
        if not kl_is_of_p:
            d_logits.mul_(1 - teacher_weight)[:, :shared].add_(log_soft_p.exp_(), alpha=scale)
        d_logits[:, :shared].sub_(q, alpha=scale)
    if torch.compiler.is_compiling():  # A comparison fuses with all the rest, and a scatter does not.
        d_logits = d_logits + (teacher_weight - 1) * (torch.arange(logits.shape[1], device=logits.device) == answers)
    else:
        d_logits.scatter_add_(1, answers, d_logits.new_full(answers.shape, teacher_weight - 1))
    if transform != IDENTITY:
        d_logits.mul_(transform.slope(logits))
    return sums, d_logits.to(logits.dtype)


@functools.cache
def _compiled_of_chunk() -> Compiled:
    return Compiled(_of_chunk, dynamic=True)


def _softened(logits: Tensor, temperature: float) -> Tensor:
    return (logits if temperature == 1 else logits.float() / temperature).log_softmax(-1, dtype=torch.float32)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, without a temporary as large as `total`."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
        return
    step = max(1, LOGITS_AT_ONCE[total.device.type] // 8 // total.shape[1])
    for part, rows in zip(total.split(step), left.split(step), strict=True):
        part += rows @ right


def log_probabilities(logits: Logits, labels: Tensor, labelled: Tensor | None = None) -> Tensor:
    """Return each label's log-probability, and 0 where there is no label."""
    return _LogProbabilities.apply(*logits, labels, _labelled(labels, labelled))


class _LogProbabilities(torch.autograd.Function):
    """For a loss that weighs its tokens only once it has seen them all: the backward pass recomputes each chunk."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        transform: Transform,
        added: Tensor | None,
        added_to: Tensor | None,
        labels: Tensor,
        labelled: Tensor,
    ) -> Tensor:
        ctx.dtype, ctx.transform = _compute_dtype(hidden), transform
        ctx.save_for_backward(hidden, weight, bias, added, added_to, labels, labelled)
        logits = Logits(hidden, weight, bias, ctx.transform, added, added_to).to(ctx.dtype)
        result = torch.zeros(len(labels), device=hidden.device)
        with torch.autocast(hidden.device.type, enabled=False):
            for rows in chunks(logits, labelled):
                log_p = logits.rows(rows).log_softmax(-1, dtype=torch.float32)
                result[rows] = log_p.gather(1, labels[rows, None])[:, 0]
                del log_p  # Or it would still be in memory while the next chunk is computed.
        return result

    @staticmethod
    def backward(ctx: Any, scales: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, added, added_to, labels, labelled = ctx.saved_tensors
        logits = Logits(hidden, weight, bias, ctx.transform, added, added_to).to(ctx.dtype)
        gradients = _zero_gradients((hidden, weight, bias, None, added), ctx.needs_input_grad)
        for rows in chunks(logits, labelled):
            # A log-probability's gradient is one_hot(label) - softmax(logits).
            chunk = logits.rows(rows)
            d_logits, slope = chunk.softmax(-1, dtype=torch.float32), logits.transform.slope(chunk)
            del chunk
            d_logits.mul_(-scales[rows, None])
            d_logits.scatter_add_(1, labels[rows, None], scales[rows, None])
            _add_gradients(gradients, logits, rows, d_logits if logits.transform == IDENTITY else d_logits.mul_(slope))
        return (*gradients, None, None, None)


def _compute_dtype(hidden: Tensor) -> torch.dtype:
    device = hidden.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype


def _labelled(labels: Tensor, known: Tensor | None) -> Tensor:
    return (labels != IGNORE).nonzero()[:, 0] if known is None else known


def chunks(logits: Logits, rows: Tensor, times: int = 1) -> tuple[Tensor, ...]:
    """Divide the indices of some rows into even chunks, of up to so many `times` `LOGITS_AT_ONCE` logits."""
    most = max(1, times * LOGITS_AT_ONCE[rows.device.type] // logits.vocabulary)
    return rows.tensor_split(max(1, -(-len(rows) // most)))


def _zero_gradients(tensors: Sequence[Tensor | None], needed: Sequence[bool]) -> list[Tensor | None]:
    return [
        torch.zeros_like(tensor) if wanted and tensor is not None else None
        for tensor, wanted in zip(tensors, needed, strict=False)
    ]


def _add_gradients(gradients: list[Tensor | None], logits: Logits, rows: Tensor, d_logits: Tensor) -> None:
    d_hidden, d_weight, d_bias, _, d_added = gradients
    if d_bias is not None:
        d_bias += d_logits.sum(0, dtype=torch.float32)
    if d_added is not None:
        d_added[rows] = d_logits[:, logits.added_to].to(d_added.dtype)
    if logits.weight is not None:
        d_logits = d_logits.to(logits.weight.dtype)
    if d_weight is not None:
        _add_product(d_weight, d_logits.T, logits.hidden[rows])
    if d_hidden is not None:
        d_hidden[rows] = (d_logits if logits.weight is None else d_logits @ logits.weight).to(d_hidden.dtype)
