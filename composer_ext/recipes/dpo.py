"""Direct preference optimization (Rafailov et al., arXiv 2305.18290): one round of self-play, on ready pairs."""

import logging

from composer_ext.config.schema import Spin
from composer_ext.recipes.spin import SelfPlay
from composer_ext.training.run import Run

log = logging.getLogger(__name__)


def train(run: Run) -> None:
    assert run.config.dpo is not None
    Preferences(run, Spin(rounds=1, **run.config.dpo.model_dump())).play()


class Preferences(SelfPlay):
    """It is judged by its margins. The loss of the chosen answers often rises, and that is no fault here."""

    def name_of(self, number: int) -> str:
        return "trained" if number else "start"

    def log_measures(self, number: int, measures: dict[str, float]) -> None:
        log.info("Held-out log-probability: %.1f chosen, %.1f rejected.", measures["real"], measures["generated"])
        if number == 0:
            return
        log.info("The margin is %.2f, and above 0 in %.0f%% of pairs.", measures["margin"], 100 * measures["accuracy"])
        if measures["margin"] <= 0:
            log.warning("The model has not learned to prefer the held-out chosen answers. Try more pairs.")

    def export(self) -> None:
        self.make_result_of(1)
