"""The rounds of self-play: generate, score, train and evaluate, each step only if no earlier start finished it."""

import logging
import os
import shutil
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from composer import Trainer

from composer_ext import files
from composer_ext.checkpoint import reader
from composer_ext.config.schema import Spin
from composer_ext.data import batching, loaders
from composer_ext.data.order import SampleOrder
from composer_ext.parallel import collectives
from composer_ext.recipes import builders, evaluation
from composer_ext.recipes.pairs import Opponent, Pairs, Policy, collate_pairs, pair_length
from composer_ext.recipes.stage import RESULT, Stage
from composer_ext.recipes.trainer import build_trainer, discard, fit
from composer_ext.report.tables import mean
from composer_ext.spin.journal import Journal, Row
from composer_ext.spin.loss import margins

log = logging.getLogger(__name__)


class SelfPlay:
    """Round 0 stands for the model that the run starts from."""

    def __init__(self, stage: Stage, settings: Spin) -> None:
        self.stage, self.settings = stage, settings
        self.rounds: dict[str, dict[str, Any]] = stage.summary.get("rounds", {})
        self._models: dict[int, str | Path] = {0: stage.config.source}
        self.training = {name: domain.train for name, domain in stage.data.domains.items()}

    def run(self) -> None:
        self.stage.note(rounds=self.rounds)  # From here on the folder holds answers, which other settings must not use.
        for number in range(self.settings.rounds + 1):
            if "loss" in self.rounds.get(str(number), {}):
                continue
            if not number or self._is_trained(number):
                self._evaluate(number)
                continue
            log.info("Round %d of %d.", number, self.settings.rounds)
            trainer = self._trainer(number, self._pairs(number))
            try:
                fit(trainer, self.stage.round_folder(number))
                discard(trainer)
                self.stage.export(self.stage.round_folder(number))
                self._note(number, trained=True)
                trainer.logger.log_metrics({f"held_out/{key}": value for key, value in self._evaluate(number).items()})
            finally:
                trainer.engine.close()
        self._export_best()

    def _is_trained(self, number: int) -> bool:
        # The note follows the export, which an object store receives file by file.
        noted = self.rounds.get(str(number), {}).get("trained", False)
        return noted and collectives.on_first_rank(lambda: self.stage.round_folder(number).has(RESULT))

    def _note(self, number: int, **entries: Any) -> None:
        self.rounds.setdefault(str(number), {}).update(entries)
        self.stage.note(rounds=self.rounds)

    def _model(self, number: int) -> str | Path:
        if number not in self._models:
            self._models[number] = reader.pull(self.stage.round_folder(number), RESULT)
        return self._models[number]

    def _journal(self, number: int, name: str) -> Journal:
        folder = self.stage.round_folder(number)
        collectives.on_first_rank(lambda: folder.pull(name))
        return Journal(folder.root / name, lambda file: folder.push(f"{name}/{file.name}"))

    def _pairs(self, number: int) -> Pairs:
        stage, settings = self.stage, self.settings
        # The rounds go on through the data, so that all prompts are used before any is used twice.
        order, count = stage.data.new_order(stage.config.seed), sum(map(len, self.training.values()))
        count = min(count, settings.prompts or count)
        drawn = [order.draw(quietly=True) for _ in range(number * count)][-count:]
        asked = Pairs([{"domain": domain, "index": index} for domain, index in drawn], self.training)
        opponent = Opponent(stage, settings, self._model(number - 1))
        rows = opponent.answer(self._journal(number, "answers"), asked, number, use_ready=number == 1)
        cut_off = sum(row["cut_off"] for row in rows)
        log.info("Of %d answers, %d were cut off by spin.max_new_tokens or max_seq_len.", len(rows), cut_off)
        self._note(number, answers=len(rows), cut_off=cut_off)
        if settings.mix_previous and number > 1:
            rows += [row for _, row in sorted(self._journal(number - 1, "answers").rows.items())]
        return opponent.score(self._journal(number, "pairs"), Pairs(rows, self.training))

    def _trainer(self, number: int, pairs: Pairs) -> Trainer:
        stage, config = self.stage, self.stage.config
        stage.release_frozen()
        order = SampleOrder({"pairs": pairs}, {"pairs": 1}, f"{config.seed}/{number}")
        layout = stage.data.layout(stage.plan.rows)
        batches = batching.TrainingExamples(order, config.global_train_batch_size, layout, pair_length, collate_pairs)
        with stage.trainable(self._model(number - 1)) as model:
            policy = Policy(model, stage.data.tokenizer, stage.runtime, self.settings)
            spec = batching.data_spec(batches, paired=True)
            return build_trainer(stage, builders.Components(config), policy, spec, round_=number)

    def _evaluate(self, number: int) -> dict[str, float]:
        """Measure a round's model on held-out prompts, against the answers of round 0, so that rounds compare."""
        stage, config = self.stage, self.stage.config
        held_out = {name: domain.held_out for name, domain in stage.data.domains.items()}
        asked: list[Row] = [
            {"domain": name, "index": index}
            for name, rows in held_out.items()
            for index in loaders.evenly_spaced(len(rows), config.eval_sequences)
        ]
        first, model = (Opponent(stage, self.settings, self._model(which)) for which in (0, number))
        rows = first.answer(self._journal(0, "held-out-answers"), Pairs(asked, held_out), 0, use_ready=True)
        start = first.score(self._journal(0, "held-out-pairs"), Pairs(rows, held_out))
        pairs = model.score(self._journal(number, "held-out-pairs"), start)
        scores, before = (torch.tensor([row["opponent"] for row in found.rows]) for found in (pairs, start))
        lengths = torch.tensor([[example.is_answer.sum() for example in pairs[n][:2]] for n in range(len(pairs))])
        per_token, margin = scores / lengths, margins(scores, before)
        measured = evaluation.measure(model.model, stage.held_out, stage.runtime, config.eval_subset_num_batches)
        result = {
            "loss": mean(measured["loss"]),
            "margin": float(margin.mean()),
            "real": float(scores[:, 0].mean()),
            "generated": float(scores[:, 1].mean()),
            "prefers_real": fmean((per_token[:, 0] > per_token[:, 1]).tolist()),
        }
        log.info(
            "Round %d, held out: loss %.3f, margin %.2f, log-probability %.1f real and %.1f generated, "
            "real preferred in %.0f%%.",
            number, *list(result.values())[:4], 100 * result["prefers_real"],
        )  # fmt: skip
        if number and result["loss"] > (earlier := self.rounds[str(number - 1)]["loss"]):
            log.warning(
                "Round %d got worse: held-out loss rose from %.3f to %.3f. "
                "Try a lower optimizer.lr or a higher spin.supervised_weight.",
                number, earlier, result["loss"],
            )  # fmt: skip
        stage.note_model(f"round {number}" if number else "start", **measured)
        self._note(number, **result)
        return result

    def _export_best(self) -> None:
        stage = self.stage
        best = min(range(1, self.settings.rounds + 1), key=lambda number: self.rounds[str(number)]["loss"])
        source = self._model(best)

        def write() -> None:
            with files.atomic(stage.folder.root / RESULT) as folder:
                shutil.copytree(source, folder, copy_function=_link_or_copy)
            stage.folder.push(RESULT)

        collectives.on_first_rank(write)
        stage.note(best_round=best)
        log.info("Round %d has the lowest held-out loss of the rounds, and is the result.", best)
        if self.rounds[str(best)]["loss"] > self.rounds["0"]["loss"]:
            log.warning("Even that round has a higher held-out loss than the model that the run started from.")


def _link_or_copy(source: str, target: str) -> None:
    """Only weights are linked: people edit the other files, and a link would carry that into the round's folder."""
    try:
        (os.link if source.endswith(".safetensors") else shutil.copy)(source, target)
    except OSError:
        shutil.copy(source, target)
