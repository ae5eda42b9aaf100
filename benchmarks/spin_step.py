"""One training step of self-play on SmolLM2-135M-Instruct, with stored log-probabilities and with two models."""

import numpy as np

from benchmarks.common import median_seconds, show
from benchmarks.shapes import INSTRUCT
from composer_ext import AdamMini
from composer_ext.config.schema import Spin
from composer_ext.data.tokenizing.examples import Example
from composer_ext.models import hub
from composer_ext.objectives.pairs import Pair, Policy, collate_pairs
from composer_ext.parallel.runtime import Runtime
from tests.support.two_models import two_model_loss

if __name__ == "__main__":
    model, opponent = (hub.load_model(INSTRUCT).float() for _ in range(2))
    policy, optimizer = Policy(model, None, Runtime.start("fp32"), Spin()), AdamMini(model, lr=1e-7)
    tokens = np.random.default_rng(0).integers(1000, size=(2, 2, 256))
    batch = collate_pairs([[Pair(Example.of(a[:64], a[64:]), Example.of(a[:64], b[64:]))] for a, b in tokens])

    def step(loss):
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    seconds = median_seconds(
        {
            "two models": lambda: step(two_model_loss(model, opponent, batch)),
            "stored": lambda: step(policy.loss(policy(batch), batch)["total"]),
        },
        rounds=3,
    )
    show(["", "seconds", "ratio"], *([name, time, time / seconds["two models"]] for name, time in seconds.items()))
