"""The table of pruning methods. It imports no torch, so that a config can be checked against it at once."""

import importlib
from dataclasses import dataclass
from types import ModuleType


@dataclass(frozen=True)
class Method:
    """What a method needs and does. Its module has the work.

    A one-shot method cuts before training. Its module has `choose_units(source, shapes, calibration)`, which
    returns a `Selection`. A learned method cuts after training. Its module has `build_algorithm(shape, scores,
    options)`, which returns a Composer algorithm with a `convergence()`, and `learned_units(algorithm)`. Its
    options are a section of the schema, `prune.<its name>`.
    """

    module: str
    learned: bool = False
    needs_calibration: bool = False  # Even when the shape is given.
    refits: bool = False  # Unless `prune.refit` is false.

    def load(self) -> ModuleType:
        return importlib.import_module(self.module)


# By `prune.method`.
METHODS = {
    "activation": Method("composer_ext.pruning.methods.activation", needs_calibration=True, refits=True),
    "shear": Method("composer_ext.pruning.methods.shearing", learned=True, refits=True),
    "magnitude": Method("composer_ext.pruning.methods.magnitude"),
}
