"""Train on next-token loss, with a teacher and dynamic batch loading if the config asks for them."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from composer import Algorithm, Callback

from composer_ext.checkpoint.folder import batch_of
from composer_ext.data.batching.mixture import predict_loss
from composer_ext.data.batching.order import Stretch
from composer_ext.loading.models import read_model
from composer_ext.models import wrappers
from composer_ext.objectives.causal_lm import Teacher
from composer_ext.parallel import collectives
from composer_ext.report import history
from composer_ext.runs import names
from composer_ext.runs.record import MeasuredModel
from composer_ext.training import generated, learning_rate
from composer_ext.training.callbacks.divergence_guard import DivergenceGuard
from composer_ext.training.callbacks.dynamic_loading import DynamicLoading
from composer_ext.training.callbacks.finite_guard import require_finite
from composer_ext.training.callbacks.held_out_loss import HeldOutLoss
from composer_ext.training.callbacks.pause import Pause
from composer_ext.training.generated import GeneratedAnswers
from composer_ext.training.pace import MOST_STEPS, Pace
from composer_ext.training.run import Run
from composer_ext.training.stored_teacher import StoredTeacher, batches_in_run
from composer_ext.training.student import Student
from composer_ext.training.trainer import build_trainer, fit, free_memory

log = logging.getLogger(__name__)

InATrial = Callable[[Any], AbstractContextManager[Any]]


def train_and_export(run: Run, model_path: str | Path, row_before: str, row_after: str) -> None:
    """Train as `train_next_token` does, and make the outcome the run's result."""
    models = run.record.models
    in_4_bits = run.config.model.load_in_4bit  # The Trainer's model is then neither the source nor the export.
    if in_4_bits and run.config.eval_first and row_before not in models:
        run.record_model(row_before, run.measure(model_path))
    checkpoint = train_next_token(run, model_path, row_before, None if in_4_bits else row_after)
    for name in names.results(run.job):
        run.folder.export(checkpoint, name, base=model_path)
    if in_4_bits:
        run.record_model(row_after, run.measure(run.folder.fetch_model(names.RESULT)))
    if (run.job.tasks or run.config.eval_prompts or run.scores_answers) and not run.config.model.foundry_arguments:
        run.record_comparison({row_before: model_path, row_after: run.folder.fetch_model(names.RESULT)})
        log_tasks(run, {row_before: 0, row_after: batch_of(checkpoint.name)})
    if row_before in models and run.is_worse(row_after, row_before):
        log.warning("Training made the model worse. Try a lower optimizer.lr, in a new save_folder.")


def log_tasks(run: Run, batches: Mapping[str, int]) -> None:
    """Add the accuracies of some rows to metrics.jsonl, at their batches, under llm-foundry's names."""
    if collectives.rank() != 0:
        return
    scored = {entry.get("label") for entry in run.job.foundry_tasks}
    for row, batch in batches.items():
        metrics = {}
        for task in (task for task in run.job.tasks if task.label not in scored):
            kind = "LM" if task.icl_task_type == "language_modeling" else "MultipleChoice"
            metrics[f"metrics/{task.name}/InContextLearning{kind}Accuracy"] = (
                run.record.models[row].tasks[task.name].accuracy
            )
        if metrics:
            history.append_metrics(run.folder.root / history.METRICS, batch, metrics)


def train_next_token(
    run: Run,
    model_path: str | Path,
    row_before: str | None,
    row_after: str | None,
    algorithms: Sequence[Algorithm] = (),
    teacher_channels: Sequence[int] | None = None,
    while_finding_rate: InATrial = nullcontext,
) -> Path:
    """Train the model at `model_path`, or go on from the newest checkpoint. Return the last checkpoint.

    Args:
        row_before: The row of the results table for the held-out loss before training, if that is wanted.
        row_after: The same for the loss after training.
        teacher_channels: Those of the teacher's hidden channels that the model has, if it was cut from the teacher.
        while_finding_rate: Given the model, it returns the context in which a learning rate is sought for it.
    """
    if run.config.mixture.dynamic and run.data.order is not None:
        _reference_losses(run)
    student = Student(model_path, run.plan, run.frozen, run.folder, run.record, teacher_channels)
    whose = generated.answers_of(run.job, run.data)
    run = _after_trials(run, student, whose, while_finding_rate)
    student = replace(student, plan=run.plan)
    if whose == "data" and not run.config.stores_teacher:
        return _fit(run, student, student.teacher(run.data, []), row_before, row_after, algorithms)

    answers, done = GeneratedAnswers(student, run.data), run.folder.newest_batch()
    phases = generated.phases(whose, batches_in_run(run.data, run.plan.microbatch_size))
    for phase in [each for each in phases[:-1] if each.batches.stop > done] + phases[-1:]:
        is_last = phase is phases[-1]
        in_phase = replace(run, data=answers.data_for(phase, done))
        stop = batches_in_run(in_phase.data, run.plan.microbatch_size) if is_last else phase.batches.stop
        teacher = student.teacher(in_phase.data, [Stretch(run.config.seed, range(min(done, stop), stop))])
        pause = [] if is_last else [Pause(stop)]
        checkpoint = _fit(in_phase, student, teacher, row_before, row_after if is_last else None, algorithms, pause)
        done, teacher = batch_of(checkpoint.name), None
    return checkpoint


def _fit(
    run: Run,
    student: Student,
    teacher: Teacher | None,
    row_before: str | None,
    row_after: str | None,
    algorithms: Sequence[Algorithm],
    last_callbacks: Sequence[Callback] = (),
) -> Path:
    config, data = run.config, run.data
    held_out = HeldOutLoss(data.held_out)
    callbacks: list[Callback] = [held_out]
    if config.mixture.dynamic and data.order is not None:
        callbacks.append(DynamicLoading(data.order, held_out, _reference_losses(run), config.mixture))
    guard = DivergenceGuard(start=0.0, advice=_advice(run))
    if not algorithms:  # Gates raise the loss as they close.
        callbacks.append(guard)
    tasks, task_callbacks = data.tasks()
    evaluators = [*data.held_out.values(), *tasks]
    model = student.model(data, teacher)
    sizes = wrappers.sizes(model.model)
    batches = student.batches(data, teacher)
    rate, callbacks = run.record.learning_rate, [*callbacks, *task_callbacks, *last_callbacks]
    trainer = build_trainer(run.plan, run.runtime, run.folder, model, batches, rate, evaluators, algorithms, callbacks)

    def record_losses(name: str) -> None:
        just_evaluated = held_out.batch == int(trainer.state.timestamp.batch)
        if evaluators and not just_evaluated:
            trainer.eval()
        for loss in held_out.losses.values():
            require_finite("The held-out loss", loss, int(trainer.state.timestamp.batch))
        run.record_model(name, MeasuredModel(**sizes, loss=held_out.losses))

    try:
        is_resumed = bool(run.folder.checkpoints())  # Then it is too late to measure the model before training.
        if row_before is not None and config.eval_first and row_before not in run.record.models and not is_resumed:
            record_losses(row_before)
        if row_before in run.record.models:
            guard.start = max(run.record.models[row_before].loss.values(), default=0.0)
        run.record_training(trainer)
        checkpoint = fit(trainer, run.folder)
        if row_after is not None:
            record_losses(row_after)
    finally:
        trainer.engine.close()  # Trainer.close() adds a barrier, at which a rank that failed alone would hang.
    # A dead model gives every token the same probability, and so a finite loss.
    is_paused = any(isinstance(callback, Pause) for callback in last_callbacks)
    if not is_paused and held_out.losses and min(held_out.losses.values()) >= 0.99 * math.log(len(data.tokenizer)):
        log.warning("The trained model is no better than guessing. Try a lower optimizer.lr, in a new save_folder.")
    free_memory(trainer)
    if teacher is not None and isinstance(teacher.model, StoredTeacher):
        teacher.model.remove()
    return checkpoint


def _after_trials(run: Run, student: Student, whose: str, in_a_trial: InATrial) -> Run:
    """Find a learning rate, and the batches that fit a time, on the data's own answers. The models are dropped."""
    config, data = run.config, run.data
    loads_a_rate = config.load_path and not config.load_weights_only
    finds_rate = config.finds_learning_rate and run.record.learning_rate is None and not loads_a_rate
    if not (finds_rate or config.seconds):
        return run
    pace = Pace(run.plan, config.seconds or math.inf)
    teacher, rate = student.teacher(data, learning_rate.stretches(config.seed)), None
    if finds_rate:
        model = student.model(data, teacher)
        with in_a_trial(model.model):
            rate = learning_rate.find(run.plan, run.runtime, run.folder, data, model)
        del model
    if config.seconds:
        _time_steps(run, student, teacher, pace, in_a_trial)
        del teacher  # The models that generate need its room.
        run = run.lasting(_batches_in_time(run, student, whose, pace))
    if rate is not None:
        batches = run.data.tokens_to_train() / (data.mean_length * config.global_train_batch_size)
        is_recovery = student.channels is not None
        run.record.learning_rate = learning_rate.for_recovery(rate, batches) if is_recovery else rate
        log.info("optimizer.lr: auto chose %.1e.", run.record.learning_rate)
        run.save_record()
        run.save_config()
    return run


def _time_steps(run: Run, student: Student, teacher: Teacher | None, pace: Pace, in_a_trial: InATrial) -> None:
    config, data = run.config, run.data
    judging, stepping = learning_rate.stretches(config.seed)
    most_steps = MOST_STEPS
    if teacher is not None and isinstance(teacher.model, StoredTeacher):
        most_steps = len(stepping.batches)
        pace.each_batch += max(collectives.gather(teacher.model.seconds)) / (most_steps + len(judging.batches))
    model, batches = student.model(data, teacher), data.training(run.plan.microbatch_size, stepping.seed)
    tokens = data.mean_length * config.global_train_batch_size if data.has_chats else None
    with in_a_trial(model.model):
        pace.time_steps(run.runtime, run.folder, model, batches, tokens, most_steps)


def _batches_in_time(run: Run, student: Student, whose: str, pace: Pace) -> int:
    if whose == "data":
        return pace.batches()
    generating = GeneratedAnswers(student, run.data).timed("teacher" if whose == "teacher" else "student")

    def besides(batches: int) -> float:
        return sum(pace.each_trainer + generating(phase) for phase in generated.phases(whose, batches))

    return pace.batches(trainers=0, besides=besides)


def _reference_losses(run: Run) -> dict[str, float]:
    """Return those that the record has. On a run's first start, find them and record them."""
    mixture, record, pruning = run.config.mixture, run.record, run.job.pruning
    if record.reference_losses is not None:
        return record.reference_losses
    if mixture.reference_losses:
        losses = mixture.reference_losses
    elif pruning is not None and not mixture.reference_models:
        losses = record.models["source"].loss
    else:
        models = [
            run.measure(name, "mixture.reference_models")
            for name in mixture.reference_models or [str(run.config.teacher)]
        ]
        losses = models[0].loss if len(models) == 1 else _predicted_losses(run, models)
    log.info("Reference losses: %s", ", ".join(f"{domain} {loss:.3f}" for domain, loss in losses.items()))
    record.reference_losses = losses
    run.save_record()
    return losses


def _predicted_losses(run: Run, models: Sequence[MeasuredModel]) -> dict[str, float]:
    """Read the curve through several models at the size of the run's result."""
    if run.job.pruning is not None and run.record.shape is not None:
        size = run.job.pruning.source.resized(run.record.shape).parameters
    else:
        size = read_model(run.job, run.config.source).num_parameters()
    sizes = [model.parameters for model in models]
    return {domain: predict_loss(sizes, [model.loss[domain] for model in models], size) for domain in models[0].loss}


def _advice(run: Run) -> str:
    rate = run.record.learning_rate
    lower = f"optimizer.lr={rate / 10:.0e}" if rate else "optimizer.lr=auto"
    cut = f" The cut model is whole, in {run.folder.location.rstrip('/')}/{names.CUT}." if run.record.kept else ""
    return f"The learning rate is too high. Set {lower}, in a new save_folder.{cut}"
