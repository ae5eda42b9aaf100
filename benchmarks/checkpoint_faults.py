"""Kill one run 100 times, half of them inside a save, varying the format and the number of ranks at each restart."""

import random
import tempfile
from pathlib import Path

from composer_ext.parallel.fsdp_keys import FORMATS
from tests.support.kills import kill_and_check


def main(root, kills=100):
    rng, outcomes = random.Random(0), []
    while len(outcomes) < kills or sum(outcome.in_save for outcome in outcomes) < kills // 2:
        behind = sum(outcome.in_save for outcome in outcomes) <= len(outcomes) // 2
        outcomes.append(kill_and_check(root, rng.choice((1, 2)), rng.choice(FORMATS), behind, rng))
    print(
        f"{len(outcomes)} kills, {sum(outcome.in_save for outcome in outcomes)} of them inside a save. No committed "
        f"checkpoint was lost, every restart resumed unaided, and the run reached batch {outcomes[-1].batch}."
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
