"""Check on a few tokens that a family's entry describes the model at hand, before any long work relies on it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from composer_ext.calibration.layerwise import LayerArguments, first_states
from composer_ext.calibration.text import Calibration
from composer_ext.errors import ConfigError, first_line
from composer_ext.models import hub, wrappers
from composer_ext.models.architecture import Shape
from composer_ext.models.decoder import DecoderModules
from composer_ext.models.family import AXES
from composer_ext.pruning.cut import Cut
from composer_ext.pruning.methods import gating
from composer_ext.pruning.selection import Units, select

_TOKENS = 16
_TOLERANCE = 0.1  # Of what the cut changes in a layer's output, beyond rounding.


def require_exact_cuts(source: DecoderModules, shapes: Sequence[Shape]) -> None:
    """One layer of each kind, cut at random, must compute what it does when it is masked."""
    for shape in _covering(shapes, source.shape):
        try:
            problem = _problem(source, shape)
        except Exception as error:  # A model that the entry misreads can raise anything.
            problem = f"a trial cut fails with {type(error).__name__}: {first_line(error):.200}"
        if problem:
            raise ConfigError(
                f"{hub.MODEL_KEY}: this {source.model.config.model_type} model cannot be cut safely: {problem}.\n"
                "It needs an entry that describes it. See docs/architecture.md#add-a-family."
            )


def _covering(shapes: Sequence[Shape], source: Shape) -> list[Shape]:
    """Return a few that between them cut every axis that any of them does."""
    found, left = [], set(AXES)

    def cut_axes(shape: Shape) -> set[str]:
        return {axis for axis in left if getattr(shape, axis) != getattr(source, axis)}

    while cut_axes(shape := max(shapes, key=lambda shape: len(cut_axes(shape)))):
        found.append(shape)
        left -= cut_axes(shape)
    return found


@torch.no_grad()
def _problem(source: DecoderModules, shape: Shape) -> str | None:
    generator = torch.Generator().manual_seed(0)
    scores = Units(
        *(torch.rand(each.shape, generator=generator) for each in Units.full(source.shape, 0.0).by_axis().values())
    )
    cut = Cut(source, selection := select(scores, source.shape, shape))
    sizes = wrappers.sizes(cut.empty.model)
    counted, found = (
        source.architecture.resized(shape).parameters,
        sizes.get("language_parameters", sizes["parameters"]),
    )
    if counted != found:
        return f"its cut should have {counted:,} parameters, and has {found:,}"

    text = Calibration.of(torch.randint(len(source.head.weight) // 2, (1, _TOKENS), generator=generator))
    gates, arguments = selection.gates(source.shape).to(source.device), LayerArguments(source, text)
    kinds = source.shape.layers.kinds or [None] * len(source.layers)
    kept = list(enumerate(selection.layers.tolist()))
    checked = dict({kinds[index]: (index, position) for position, index in reversed(kept)}.values())
    channels, hidden = selection.hidden.to(source.device), first_states(source, text)[0]
    hidden = hidden * gates.hidden.to(hidden.dtype)
    for index, layer in enumerate(source.layers[: max(checked) + 1]):
        [own] = arguments[index]
        whole = layer.run(hidden, own) if index in checked else None
        with gating.gated(source, lambda: gates):
            masked = layer.run(hidden, own)
        if whole is not None:
            smaller = cut.layer(checked[index])
            actual = smaller.run(hidden[..., channels], own) / smaller.scale * layer.scale
            if not _agree(actual, masked[..., channels], whole[..., channels], hidden[..., channels] * layer.scale):
                return f"its layer {index}, once cut, does not compute what it does when it is masked"
        hidden = masked
    return None


def _agree(actual: Tensor, masked: Tensor, whole: Tensor, entering: Tensor) -> bool:
    """It goes by the median token, since rounding may send one or two to another expert."""

    def size(values: Tensor) -> Tensor:
        return values.float().norm(dim=-1)

    rounding = 8 * max(torch.finfo(actual.dtype).eps, 1e-5) * (size(masked - entering) + size(entering) / 4)
    return bool((size(actual - masked) <= _TOLERANCE * size(whole - masked) + rounding).float().mean() > 0.5)
