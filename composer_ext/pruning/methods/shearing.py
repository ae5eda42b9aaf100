"""Learned masks as a Composer algorithm."""

import copy
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from accelerate import init_empty_weights
from composer import Algorithm, Event, State
from composer.core import Precision
from composer.loggers import Logger
from torch import Tensor
from transformers import PreTrainedModel

from composer_ext.calibration.text import Calibration
from composer_ext.errors import CheckpointError, ConfigError
from composer_ext.models.architecture import Shape
from composer_ext.models.decoder import DecoderModules
from composer_ext.models.family import AXES
from composer_ext.parallel import collectives, compat, layout
from composer_ext.pruning.candidates import LEAST_SHARE
from composer_ext.pruning.cut import cut
from composer_ext.pruning.methods import activation, gating, search
from composer_ext.pruning.methods.gates import Gates
from composer_ext.pruning.selection import Selection, Units, with_group_scores
from composer_ext.pruning.target import shapes_for

_VERSION = 2
_SETTLING = 0.75  # The share of the run after the warm-up that the gates take to settle. The rest trains the cut.
# The gates are on the model only for a batch, an evaluation or a prediction, so a run that stops leaves none behind.
_GATES_ON = (Event.BEFORE_TRAIN_BATCH, Event.EVAL_START, Event.PREDICT_START)
_GATES_OFF = (Event.AFTER_TRAIN_BATCH, Event.EVAL_END, Event.PREDICT_END)
# By model, so that the next `Shearing` can remove what an error in the middle of a batch left.
_hooks: dict[PreTrainedModel, ExitStack] = {}


def _remove_gates(model: PreTrainedModel) -> None:
    if model in _hooks:
        _hooks.pop(model).close()


class Shearing(Algorithm):
    """Learns which layers, heads, KV groups, experts, neurons and hidden channels to keep, while the weights train.

    The gates belong to the algorithm, not to the model, and have an optimizer of their own. So sharding, clipping
    and the choice of optimizer do not touch them. Call `cut()` after training. Outside the Trainer's
    batches and evaluations, the model has no gates.

    Args:
        target: The shape to reach, as for `composer_ext.prune`.
        start: Token ids from which the gates take activation scores as a start. By default all start open.
        lr: The learning rate of the gates and their multipliers. It falls to zero as the run ends.
        warmup: The share of the run over which the target sparsity rises from zero. After it the gates settle as
            open or closed, the most decided first, so that the last steps train exactly the model that is cut.
    """

    def __init__(
        self,
        target: Mapping[str, Any],
        start: Tensor | Iterable[Tensor | Mapping[str, Tensor]] | Units | None = None,
        *,
        lr: float = 1.0,
        warmup: float = 0.2,
    ) -> None:
        if not lr > 0 or not 0 <= warmup <= 1:
            raise ConfigError(f"Shearing: lr ({lr}) must be above 0, and warmup ({warmup}) between 0 and 1.")
        self._target, self._start, self._lr, self._warmup = dict(target), start, lr, warmup
        self._current: Units | None = None

    def match(self, event: Event, state: State) -> bool:
        return event in (Event.INIT, Event.BATCH_END, *_GATES_ON, *_GATES_OFF)

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        if event == Event.INIT:
            self._set_up(state)
        elif event in _GATES_ON:
            _remove_gates(self._decoder.model)
            _hooks[self._decoder.model] = gating.gated(self._decoder, self._values, self._gates.keep)
        else:
            _remove_gates(self._decoder.model)
        if self._gates.keep and event == Event.BEFORE_TRAIN_BATCH:
            self._draw(state)
        elif self._gates.keep and event == Event.AFTER_TRAIN_BATCH:
            self._fetch_gradients(state)
        elif self._gates.keep and event == Event.BATCH_END:
            self._learn(logger)

    def _draw(self, state: State) -> None:
        # The same noise on every rank, and again after a resume.
        self._drawn = self._gates.sample(state.rank_zero_seed * 1_000_003 + int(state.timestamp.batch))
        # As leaves, the gates gather their gradient over microbatches and through recomputed activations.
        self._current = Units(*(gate.detach() for gate in self._drawn.by_axis().values())).to(self._device)
        for axis in self._gates.keep:
            getattr(self._current, axis).requires_grad_()

    def _set_up(self, state: State) -> None:
        model = next((module for module in state.model.modules() if isinstance(module, PreTrainedModel)), None)
        if model is None:
            raise ConfigError("Shearing: the Trainer's model holds no Hugging Face model.")
        self._trained, self._device = state.model, compat.torch_device(state.device)
        _remove_gates(model)
        self._decoder = decoder = DecoderModules(model)
        shapes = shapes_for(decoder.architecture, self._target)
        start = self._start
        calibration = None if start is None or isinstance(start, Units) else Calibration.of(start)
        if len(shapes) > 1 and calibration is None:
            raise ConfigError("Shearing: to choose a shape for `parameters`, pass token ids as `start`.")

        def measure() -> tuple[Units | None, Shape]:
            if calibration is None:
                return start if isinstance(start, Units) else None, shapes[0]
            scores = activation.score_units(decoder, calibration)
            return scores, search.best_shape(decoder, scores, shapes, calibration)

        scores, shape = collectives.on_first_rank(measure)  # The ranks may have been given different text.
        self._gates = Gates(decoder.shape, shape, self._lr)
        if scores is not None:
            self._gates.start_from(with_group_scores(scores, decoder.shape, shape))

    def _values(self) -> Units:
        if self._current is None:
            self._current = self._gates.expected().to(self._device)
        return self._current

    def _fetch_gradients(self, state: State) -> None:
        """Nothing waits for them. They have reached the host once the Trainer has read the losses."""
        leaves = [getattr(self._current, axis) for axis in self._gates.keep]
        self._current, self._elapsed = None, compat.elapsed(state)
        scale = collectives.world_size() * (state.scaler.get_scale() if state.precision == Precision.AMP_FP16 else 1)
        flat = collectives.sum_over_ranks(torch.cat([leaf.grad.flatten() for leaf in leaves])) / scale
        self._gradients = flat.to("cpu", non_blocking=True)

    def _learn(self, logger: Logger) -> None:
        flat, elapsed, drawn = self._gradients, self._elapsed, [getattr(self._drawn, axis) for axis in self._gates.keep]
        parts = flat.split([gates.numel() for gates in drawn])
        gradients = {
            axis: part.view_as(gates) for axis, part, gates in zip(self._gates.keep, parts, drawn, strict=True)
        }
        ramp = min(1.0, elapsed / self._warmup) if self._warmup else 1.0
        if flat.isfinite().all():  # Under fp16, a step that overflows is skipped.
            self._gates.step(self._drawn, gradients, ramp, rate=1 - elapsed)
        if elapsed > self._warmup:
            self._gates.settle(min(1.0, (elapsed - self._warmup) / (_SETTLING * (1 - self._warmup))))
        for axis, report in self.convergence().items():
            logger.log_metrics(
                {f"shear/{axis}/sparsity": report["sparsity"], f"shear/{axis}/target": ramp * report["target"]}
            )

    @torch.no_grad()
    def convergence(self) -> dict[str, dict[str, float]]:
        """For each gated axis: the expected `sparsity`, its `target`, the `worst_gap` between the two in any layer or
        group, and the share of gates still `undecided` (open with a probability from 0.1 to 0.9)."""
        return {axis: self._gates.report(axis) for axis in self._gates.keep}

    def cut(self) -> PreTrainedModel:
        """Return the model in exactly the target shape, with the gates folded in. All ranks must call this."""
        model = self._decoder.model
        _remove_gates(model)
        with init_empty_weights():
            whole = type(model)(copy.deepcopy(model.config))
        whole.generation_config = model.generation_config
        prefix = next(prefix for prefix, module in layout.named_modules(self._trained) if module is model)
        weights = {}
        for shard in layout.shards(self._trained):
            if shard.name.startswith(prefix):
                names = (name.removeprefix(prefix) for name in (shard.name, *shard.aliases))
                weights.update(dict.fromkeys(names, layout.gather(shard)))
        whole.load_state_dict({**dict(model.named_buffers()), **weights}, assign=True, strict=False)
        whole.tie_weights()
        return cut(whole.eval(), *self._gates.choose())

    def _is_target(self, shape: Shape) -> bool:
        """Any shape of the right size meets `parameters`. The search may choose another than it did at the start."""
        if self._target.get("parameters") is None:
            return shape == self._gates.target
        saved, chosen = (self._decoder.architecture.resized(each).parameters for each in (shape, self._gates.target))
        return min(saved, chosen) >= LEAST_SHARE * max(saved, chosen)

    def state_dict(self) -> dict[str, Any]:
        return {"version": _VERSION, "target": self._gates.target.as_dict(), "gates": self._gates.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["version"] > _VERSION or not self._is_target(Shape(**state["target"])):
            raise CheckpointError(f"its gates were learned for another target: {state['target']}.")
        self._gates = Gates(self._decoder.shape, Shape(**state["target"]), self._lr)
        self._gates.load_state_dict(state["gates"])
        self._current = None


def build_algorithm(shape: Shape, scores: Callable[[], Units] | None, options: Mapping[str, Any]) -> Shearing:
    """`options` are the keys of `prune.shear`. There are no `scores` when the gates are about to be loaded."""
    start = scores() if scores is not None and options["start"] == "activation" else None
    target = {axis: getattr(shape, axis) for axis in AXES}
    return Shearing(target, start, lr=options["lr"], warmup=options["warmup"])


def learned_units(algorithm: Shearing) -> tuple[Selection, Units]:
    """Return the units that stay, and the values of their gates."""
    return algorithm._gates.choose()  # noqa: SLF001  Its own module may; users have `cut()`.
