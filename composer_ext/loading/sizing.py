"""What `auto` becomes in the keys that size a run, and in `distill.weight`.

The choice goes by the data, the models and the kind of device. It never goes by the number of ranks, by the settings
that save memory, or by a clock, so one recipe trains one model on any number of such devices.
"""

import math
import statistics
from typing import Any, NamedTuple

import torch

from composer_ext.config import checks
from composer_ext.config.job import CALIBRATION_KEY, Job
from composer_ext.data.batching import loaders
from composer_ext.data.tokenizing import domains
from composer_ext.data.tokenizing.text import Windows
from composer_ext.loading.data import Data, tokens_in
from composer_ext.parallel import collectives
from composer_ext.planning import timing
from composer_ext.planning.workload import workload


class _Scale(NamedTuple):
    """Seconds are at the planner's rates."""

    text_length: int
    chat_length: int  # The most. A longer chat is truncated.
    text_tokens: int  # In a step.
    chat_tokens: int
    seconds: float  # Of a run.
    shortest_step: float
    between_saves: float


_CPU = _Scale(256, 1024, 512, 1024, seconds=150, shortest_step=1, between_saves=0)
_GPU = _Scale(256, 1024, 32_768, 16_384, seconds=7200, shortest_step=0.1, between_saves=600)
_LENGTH_FROM = {60 << 30: 4096, 20 << 30: 2048, 10 << 30: 1024}  # By a GPU's memory.
_SHORTEST, _FEWEST_WINDOWS = 16, 8  # In each domain of text.
_CHAT_MARGIN = 1.25  # A trimmed vocabulary makes chats longer.
_STEPS_IN_AN_EPOCH = 64  # With little data, batches shrink to give so many.
_FEWEST_BATCHES, _FEWEST_FOR_GATES, _FEWEST_BETWEEN_SAVES = 32, 100, 20
_LONG_CALIBRATION = 98_304  # Tokens.
_TEACHERS_SHARE_OF_CHATS = 0.5  # The data's answers say what the job is, and the source may do it less well.
_MANY_CHATS, _SHORT_ANSWER = 1000, 64  # In a domain; and the mean tokens of their answers.
_MOST_EPOCHS, _MOST_EPOCHS_ON_LABELS = 4, 3


def gpu_memory() -> int | None:
    """Return the least that any rank's GPU has, or None on CPUs."""
    if not torch.cuda.is_available():
        return None
    return min(collectives.gather(torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory))


def with_sizes(job: Job, on_gpu_of: int | None) -> Job:
    """Return the job with nothing left open but a `max_duration` that is a time. All ranks must call this."""
    config, on_gpu = job.config, on_gpu_of is not None
    chosen: dict[str, Any] = {} if config.is_given("max_seq_len") else {"max_seq_len": length_for(job, on_gpu_of)}
    if "distill.weight" in config.open_keys:
        chosen["distill.weight"] = _teachers_share(checks.with_overrides(job, chosen))
    others = [key for key in ("max_duration", "save_interval") if config.lookup(key) == "auto"]
    others = others if config.is_given("global_train_batch_size") else ["global_train_batch_size", *others]
    if others:
        settings = _Steps(checks.with_overrides(job, chosen), _scale(on_gpu_of), on_gpu).settings()
        chosen |= {key: settings[key] for key in others}
    return _with_enough_calibration(checks.with_overrides(job, chosen), on_gpu_of)


def _teachers_share(job: Job) -> float:
    """Many short answers teach their job alone. A teacher would add its own mistakes, and take time from training."""
    if not _has_chats(job):
        return 1.0
    asks_for_teacher = any(job.config.is_set(f"distill.{key}") for key in ("teacher", "temperature", "answers"))
    has_only_prompts = job.answered_domains != job.domains
    if asks_for_teacher or has_only_prompts:
        return _TEACHERS_SHARE_OF_CHATS
    labels_suffice = all(_are_many_short_answers(domain.train) for domain in Data(job).domains.values())
    return 0.0 if labels_suffice else _TEACHERS_SHARE_OF_CHATS


def _are_many_short_answers(samples: domains.Joined) -> bool:
    if len(samples) < _MANY_CHATS or len(samples.chats) < len(samples):
        return False
    some = loaders.evenly_spaced(len(samples), _MANY_CHATS)
    return statistics.fmean(samples[index].is_answer.sum() for index in some) <= _SHORT_ANSWER


def _with_enough_calibration(job: Job, on_gpu_of: int | None) -> Job:
    """A refit gains from more text than it takes by default. A recovery that is as long can afford that."""
    sequences = _LONG_CALIBRATION // job.config.max_seq_len
    if not job.chooses_calibration or job.calibration_sequences >= sequences:
        return job
    is_long = _Steps(job, _scale(on_gpu_of), on_gpu_of is not None).tokens() >= _LONG_CALIBRATION
    return checks.with_overrides(job, {CALIBRATION_KEY: sequences}) if is_long else job


def what_was_chosen(given: Job, sized: Job) -> str | None:
    keys = given.config.open_keys + ["max_duration"] * (given.config.max_duration == "auto")
    settings = " ".join(f"{key}={sized.config.lookup(key)}" for key in keys)
    return f"For this data and device: {settings}" if keys else None


def with_one_length(jobs: list[Job]) -> list[Job]:
    """For commands that only measure: all their models get the `max_seq_len` that suits each."""
    if jobs[0].config.is_given("max_seq_len"):
        return jobs
    length = min(length_for(job, gpu_memory()) for job in jobs)
    return [checks.with_overrides(job, {"max_seq_len": length}) for job in jobs]


def _scale(on_gpu_of: int | None) -> _Scale:
    if on_gpu_of is None:
        return _CPU
    length = next((length for memory, length in _LENGTH_FROM.items() if on_gpu_of >= memory), _GPU.text_length)
    return _GPU._replace(text_length=length, chat_length=max(length, _GPU.chat_length))


def length_for(job: Job, on_gpu_of: int | None) -> int:
    """Return a `max_seq_len` that holds the longest chat, or that leaves every domain of text some sequences."""
    scale = _scale(on_gpu_of)
    has_chats = _has_chats(job)
    most = min(scale.chat_length if has_chats else scale.text_length, job.positions or math.inf)
    if not job.domains:
        return int(most)
    data = Data(checks.with_overrides(job, {"max_seq_len": most if has_chats else 2}))
    if has_chats:
        return int(min(most, _power_of_two(2 * _CHAT_MARGIN * data.longest)))
    tokens = [
        sum(part.tokens for part in samples.parts if isinstance(part, Windows)) // windows
        for domain in data.domains.values()
        for samples, windows in ((domain.train, _FEWEST_WINDOWS), (domain.held_out, 2))
    ]
    return int(min(most, max(_SHORTEST, _power_of_two(min(filter(None, tokens), default=1)))))


def _has_chats(job: Job) -> bool:
    groups = domains.groups_of(job.answered_domains, job.recipe.reads)
    return job.recipe.reads != "anything" or any(group.holds_chats for group in groups)


def _power_of_two(most: float) -> int:
    return 1 << max(0, int(most).bit_length() - 1)


class _Steps:
    def __init__(self, job: Job, scale: _Scale, on_gpu: bool) -> None:
        self.job, self.scale, config = job, scale, job.config
        self.samples, sample_tokens, step_tokens = math.inf, float(config.max_seq_len), scale.text_tokens
        if job.domains:
            data = Data(job)
            self.samples, sample_tokens = data.training_samples, data.mean_length
            step_tokens = scale.chat_tokens if data.has_chats else scale.text_tokens
        self.batch = config.global_train_batch_size
        if not config.train_loader and not config.is_given("global_train_batch_size"):
            self.batch = max(2, _power_of_two(min(step_tokens / sample_tokens, self.samples / _STEPS_IN_AN_EPOCH)))
        work = workload(job, on_gpu, "fp32", microbatch_size=1, traced=False)
        seconds = timing.computing_seconds(work, self.batch * sample_tokens, recomputes=False)
        self.step_seconds, self.sample_tokens = max(seconds, scale.shortest_step), sample_tokens

    def tokens(self) -> float:
        """About how many the run trains on, once `max_duration` is not `auto`."""
        config = self.job.config
        if config.seconds:
            return config.seconds / self.step_seconds * self.batch * self.sample_tokens
        return tokens_in(config, self.samples, self.sample_tokens) if config.trains else 0

    def settings(self) -> dict[str, Any]:
        between_saves = max(_FEWEST_BETWEEN_SAVES, int(self.scale.between_saves / self.step_seconds))
        return {
            "global_train_batch_size": self.batch,
            "max_duration": self._duration(),
            "save_interval": f"{between_saves}ba",
        }

    def _duration(self) -> str:
        job, in_time, in_an_epoch = self.job, self.scale.seconds / self.step_seconds, self.samples / self.batch
        if job.recipe.has_rounds:
            return "1ep"
        if job.recipe.reads == "chats":  # Fine-tuning leaves out no example.
            return f"{max(1, min(int(in_time / in_an_epoch), _MOST_EPOCHS_ON_LABELS))}ep"
        batches = math.ceil(min(max(in_time, _FEWEST_BATCHES), _MOST_EPOCHS * in_an_epoch))
        return f"{max(batches, _FEWEST_FOR_GATES if job.pruning and job.pruning.method.learned else 1)}ba"
