"""Self-play. Each round generates, scores, trains and evaluates, skipping what an earlier start finished."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
from composer import DataSpec, Trainer

from composer_ext.config.schema import Spin
from composer_ext.data.batching import loaders, microbatches
from composer_ext.data.batching.order import SampleOrder
from composer_ext.evaluation import held_out
from composer_ext.export.huggingface import copy_model
from composer_ext.loading.trainable import trainable_model
from composer_ext.objectives.pairs import Pairs, Policy, collate_pairs, pair_length
from composer_ext.objectives.preference import margins
from composer_ext.report.tables import mean
from composer_ext.resumable.row_store import Row, RowStore
from composer_ext.runs import names
from composer_ext.runs.names import RESULT
from composer_ext.runs.record import Round
from composer_ext.training.pace import Pace
from composer_ext.training.reference_model import ReferenceModel
from composer_ext.training.run import Run
from composer_ext.training.trainer import build_trainer, fit, free_memory

log = logging.getLogger(__name__)

_WORSE = 1.01  # A held-out loss that rises by less says nothing.


def train(run: Run) -> None:
    assert run.config.spin is not None
    SelfPlay(run, run.config.spin).play()


class SelfPlay:
    """Round 0 stands for the model that the run starts from. It is only evaluated."""

    def __init__(self, run: Run, settings: Spin) -> None:
        self.run, self.settings = run, settings
        self.training_examples = {name: domain.train for name, domain in run.data.domains.items()}
        self.held_out_examples = {name: domain.held_out for name, domain in run.data.domains.items()}
        self._model_paths: dict[int, str | Path] = {0: run.config.source}
        if run.record.rounds is None:
            run.record.rounds = {}
        self.rounds = run.record.rounds

    def play(self) -> None:
        self.run.save_record()  # From here on the folder holds answers, which other settings must not use.
        for number in range(self.settings.rounds + 1):
            if self.rounds.get(number, Round()).is_evaluated:
                continue
            if number == 0 or self._stored_model(number) is not None:
                self._evaluate(number)
            else:
                with self._training(number) as trainer:
                    measures = self._evaluate(number)
                    trainer.logger.log_metrics({f"held_out/{name}": value for name, value in measures.items()})
        if self.run.scores_answers:
            self.run.record_comparison({self.name_of(number): self._model_path(number) for number in self._at_hand()})
        self.export()

    def _at_hand(self) -> list[int]:
        """Return the rounds whose models are there. One that the user has deleted keeps its figures."""
        return [number for number in range(self.settings.rounds + 1) if self._stored_model(number) is not None]

    @contextmanager
    def _training(self, number: int) -> Iterator[Trainer]:
        """Train a round and export its model. Then yield its Trainer, whose loggers are still open."""
        if self.run.job.recipe.rounds_key:
            log.info("Round %d of %d.", number, self.settings.rounds)
        folder, seconds = self.run.folder.of_round(number), self.run.config.seconds
        pace = Pace(self.run.plan, seconds) if seconds else None
        pairs = self._training_pairs(number)
        if pace is not None:
            self._fit_rounds_to_the_time(pace, number, pairs)
        run = self.run
        policy, batches = self._policy_and_batches(number, pairs)
        trainer = build_trainer(run.plan, run.runtime, run.folder, policy, batches, round_number=number)
        try:
            self.run.record_training(trainer)
            checkpoint = fit(trainer, folder)
            free_memory(trainer)
            for name in names.results(self.run.job):
                folder.export(checkpoint, name, base=self._model_path(number - 1))
            self._model_paths[number] = folder.fetch_model(RESULT)
            self._update_round(number, trained=True)
            yield trainer
        finally:
            trainer.engine.close()

    def _fit_rounds_to_the_time(self, pace: Pace, number: int, pairs: Pairs) -> None:
        """Each later round is taken to cost as much as this one."""
        for_pairs, later = pace.spent(), self.settings.rounds - 1
        pace.time_steps(self.run.runtime, self.run.folder.of_round(number), *self._policy_and_batches(number, pairs))
        batches = pace.batches(1 + later, besides=lambda count: later * (for_pairs + count * pace.each_batch))
        self.run = self.run.lasting(batches)

    def _stored_model(self, number: int) -> str | Path | None:
        """Return a round's model if it was trained and is whole."""
        if number not in self._model_paths and self.rounds.get(number, Round()).trained:
            folder = self.run.folder.of_round(number)
            if all(folder.model(name) for name in names.results(self.run.job)):
                self._model_paths[number] = folder.root / RESULT
        return self._model_paths.get(number)

    def _model_path(self, number: int) -> str | Path:
        """Return a finished round's model. If that is damaged, make it again from its checkpoint or its pairs."""
        if self._stored_model(number) is None:
            log.warning("The model of round %d is missing or damaged, so it is made again.", number)
            with self._training(number):
                pass
        return self._model_paths[number]

    def _reference(self, number: int) -> ReferenceModel:
        return ReferenceModel(self.run.plan, self.run.data, self.run.frozen, self.settings, self._model_path(number))

    def _update_round(self, number: int, **fields: float) -> None:
        self.rounds[number] = self.rounds.get(number, Round()).model_copy(update=fields)
        self.run.save_record()

    def _store(self, number: int, name: str) -> RowStore:
        return self.run.folder.of_round(number).row_store(name)

    def _prompts(self, number: int) -> list[Row]:
        """The rounds go on through the data, so that all prompts are used before any is used twice."""
        available = sum(len(examples) for examples in self.training_examples.values())
        per_round = min(available, self.settings.prompts or available)
        order = self.run.data.new_order(self.run.config.seed)
        drawn_so_far = [order.draw(quietly=True) for _ in range(number * per_round)]
        return [{"domain": domain, "index": index} for domain, index in drawn_so_far[-per_round:]]

    def _answers(self, number: int) -> list[Row]:
        store, prompts = self._store(number, "answers"), self._prompts(number)
        if not store.missing(len(prompts)):  # Then the model that gave them need not be there.
            return [store.rows[position] for position in range(len(prompts))]
        asked = Pairs(prompts, self.training_examples)
        return self._reference(number - 1).answer(store, asked, round_number=number, use_rejected=number == 1)

    def _training_pairs(self, number: int) -> Pairs:
        rows = self._answers(number)
        cut_off = sum(row["cut_off"] for row in rows)
        if self.run.job.generation_batch_size:
            log.info("Of %d answers, %d were cut off by spin.max_new_tokens or max_seq_len.", len(rows), cut_off)
        self._update_round(number, answers=len(rows), cut_off=cut_off)
        if self.settings.mix_previous and number > 1:
            rows += self._answers(number - 1)
        return self._reference(number - 1).score(self._store(number, "pairs"), Pairs(rows, self.training_examples))

    def _policy_and_batches(self, number: int, pairs: Pairs) -> tuple[Policy, DataSpec]:
        run, config = self.run, self.run.config
        run.frozen.release()
        order = SampleOrder({"pairs": pairs}, {"pairs": 1}, seed=f"{config.seed}/{number}")
        layout = run.data.layout(run.plan.microbatch_size)
        batches = microbatches.TrainingExamples(
            order, config.global_train_batch_size, layout, pair_length, collate_pairs
        )
        batches = batches.limited_to(config.train_subset_num_batches)
        model = trainable_model(
            run.plan, run.runtime, run.data, self._model_path(number - 1), run.record.token_rows or ()
        )
        policy = Policy(model, run.data.tokenizer, run.runtime, self.settings)
        return policy, microbatches.data_spec(batches, paired=True)

    def _held_out_pairs(self) -> Pairs:
        """Return held-out prompts, answered and scored by round 0. All rounds are measured on these, to compare."""
        prompts: list[Row] = [
            {"domain": domain, "index": index}
            for domain, examples in self.held_out_examples.items()
            for index in loaders.evenly_spaced(len(examples), self.run.config.eval_sequences)
        ]
        start = self._reference(0)
        answers = self._store(0, "held-out-answers")
        rows = start.answer(answers, Pairs(prompts, self.held_out_examples), round_number=0, use_rejected=True)
        return start.score(self._store(0, "held-out-pairs"), Pairs(rows, self.held_out_examples))

    def _evaluate(self, number: int) -> dict[str, float]:
        """Measure a round's model, record the measures, and return them."""
        run = self.run
        at_start = self._held_out_pairs()
        # The round's model is scored as a reference model is, which it will be in the next round.
        latest = self._reference(number)
        pairs = latest.score(self._store(number, "held-out-pairs"), at_start)
        model = run.frozen.load(latest.name) if run.config.model.load_in_4bit else latest.model
        measured = held_out.measure(model, run.data.held_out, run.runtime, run.config.eval_subset_num_batches)
        row = self.name_of(number)
        held_out.require_finite_losses(f"The model '{row}'", measured.loss)

        scores = pairs.scores()  # [pairs, 2]: real, then generated.
        margin = margins(scores, at_start.scores())
        per_token = scores / pairs.answer_lengths()
        measures = {
            "loss": mean(measured.loss),
            "margin": float(margin.mean()),
            "accuracy": fmean((margin > 0).tolist()),
            "real": float(scores[:, 0].mean()),
            "generated": float(scores[:, 1].mean()),
            "prefers_real": fmean(torch.gt(per_token[:, 0], per_token[:, 1]).tolist()),
        }
        self.log_measures(number, measures)
        run.record.models[row] = measured
        self._update_round(number, **measures)
        return measures

    def name_of(self, number: int) -> str:
        """Return a round's row of the results table."""
        return f"round {number}" if number else "start"

    def log_measures(self, number: int, measures: dict[str, float]) -> None:
        log.info(
            "Round %d, held out: loss %.3f, margin %.2f, log-probability %.1f real and %.1f generated, "
            "real preferred in %.0f%%.",
            number,
            measures["loss"],
            measures["margin"],
            measures["real"],
            measures["generated"],
            100 * measures["prefers_real"],
        )
        if number > 0 and measures["loss"] > _WORSE * self._loss(number - 1):
            log.warning(
                "Round %d got worse: held-out loss rose from %.3f to %.3f. "
                "Try a lower optimizer.lr or a higher spin.supervised_weight.",
                number,
                self._loss(number - 1),
                measures["loss"],
            )

    def _loss(self, number: int) -> float:
        loss = self.rounds[number].loss
        assert loss is not None
        return loss

    def make_result_of(self, number: int) -> None:
        run, folder = self.run, Path(self._model_path(number)).parent
        for name in names.results(run.job):
            run.folder.write_model(name, partial(copy_model, folder / name))
        run.record.best_round = number
        run.save_record()

    def export(self) -> None:
        best = 1
        for number in range(2, self.settings.rounds + 1):
            if self.run.is_worse(self.name_of(best), self.name_of(number)):
                best = number
        self.make_result_of(best)
        log.info("Round %d is the best of the rounds, and is the result.", best)
        if self.run.is_worse(self.name_of(best), self.name_of(0)):
            log.warning("Even that round is worse than the model that the run started from.")
