"""What the layers below `recipes` must know about a recipe. The table of them is in `recipes/__init__.py`."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from composer_ext.data.reading.sources import Reads


@dataclass(frozen=True)
class Recipe:
    """Keys are dotted, as on the command line."""

    name: str
    module: str  # Its `train(run)` does the work.
    section: str | None = None  # A config that has this section runs this recipe.

    # For the checks.
    refused: Mapping[str, str] = field(default_factory=dict)  # Keys that it cannot honour, with what to tell the user.
    needs_pretrained: bool = False  # It cannot take a model that llm-foundry builds.

    # For training.
    reads: Reads = "anything"  # In `data_local`.
    fixed_keys: tuple[str, ...] = ()  # Keys that a resume may not change, besides those in `training/identity.py`.
    has_rounds: bool = False  # It trains in a folder for each round, and copies one round's model as its result.
    rounds_key: str | None = None  # The key that says how many times it trains, if that can be more than once.

    # For the memory plan.
    sequences_per_sample: int = 1
    has_dropout: bool = True  # If the model has any.
    generation_batch_key: str | None = None  # The key that says how many answers it generates at once, if it does.
    extra_exports: int = 0  # Hugging Face folders that it writes besides the one from each round.

    @property
    def goal_key(self) -> str:
        """The key whose value a run must reach to be finished."""
        return self.rounds_key or "max_duration"
