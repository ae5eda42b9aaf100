"""Tell the user what became of their data: what is held out, and what was cut, left out or not understood."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from composer_ext.data.reading.sources import Domain, Source
from composer_ext.data.tokenizing.domains import TokenizedDomain
from composer_ext.runs.record import ExampleCounts

log = logging.getLogger(__name__)

_MOST_NAMES = 3
_MOST_FIELDS = 20
_WARNINGS = {
    "empty_files": "%d file(s) had nothing to train on, and were skipped.",
    "marked_bad": "%d example(s) have a false label, and were left out.",
    "empty_answers": "%d answer(s) are empty, and are not trained on.",
    "empty_prompts": "%d answer(s) follow an empty prompt, or none, and are not trained on.",
    "same_answers": "%d pair(s) have the same two answers within max_seq_len, and are not used as pairs.",
}


def log_split(domains: Sequence[Domain], tokenized: Mapping[str, TokenizedDomain]) -> None:
    for domain in domains:
        samples = tokenized[domain.name]
        log.info(
            "Domain %s: %d sequences to train on, from %s; %d held out, %s.",
            domain.name,
            len(samples.train),
            _names(domain.train),
            len(samples.held_out),
            f"from {_names(domain.held_out)}" if domain.held_out else "drawn by the seed",
        )


def log_left_out(tokenized: Mapping[str, TokenizedDomain]) -> None:
    for name, domain in tokenized.items():
        if count := domain.held_out_also_trained:
            log.info("Domain %s: %d held-out document(s) also occur in training, and are not scored.", name, count)
        if not domain.held_out:
            log.warning("Domain %s has nothing left to hold out, so it gets no loss. Add a file named val*.", name)


def _names(sources: Sequence[Source]) -> str:
    names = ", ".join(Path(source.name).name for source in sources[:_MOST_NAMES])
    return names if len(sources) <= _MOST_NAMES else f"{names} and {len(sources) - _MOST_NAMES} more"


def log_counts(counts: Counter[str]) -> None:
    if counts["read"]:
        log.log(
            logging.WARNING if counts["truncated"] or counts["dropped"] else logging.INFO,
            "Of %d examples, %d were truncated to max_seq_len, and %d dropped for having no answer within it.",
            counts["read"],
            counts["truncated"],
            counts["dropped"],
        )
    for key, warning in _WARNINGS.items():
        if counts[key]:
            log.warning(warning, counts[key])
    if written_out := _under("written_out/", counts):
        log.warning("The chat template has no place for %s, so that is written into the turns' text.", written_out)
    if unused := _under("unused/", counts):
        log.info("These fields of the records are not used: %s.", unused)


def _under(prefix: str, counts: Counter[str]) -> str:
    names = sorted(key.removeprefix(prefix) for key in counts if key.startswith(prefix))
    return ", ".join(names[:_MOST_FIELDS] + ["..."] * (len(names) > _MOST_FIELDS))


def example_counts(counts: Counter[str]) -> ExampleCounts:
    fields = ExampleCounts.model_fields
    return ExampleCounts(**{key: counts[key] for key in fields if counts[key] or fields[key].is_required()})
