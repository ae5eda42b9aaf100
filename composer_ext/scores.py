"""Score a generated answer against its reference, and tell when one model answers clearly worse than another.

Answers are taken as summary.json has them. Only those with a reference have scores.
"""

import json
import math
import re
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

Answers = Sequence[Mapping[str, Any]]


class Score(NamedTuple):
    name: str  # Of a model's mean.
    field: str  # Of one answer.
    label: str
    sign: int = 1  # -1 if less is better.


# In the order in which they decide between two models.
SCORES = (
    Score("exact_match", "exact_match", "exact match"),
    Score("overlap", "overlap", "word overlap"),
    Score("looped", "looped", "answers that loop", sign=-1),
    Score("ended", "stopped", "answers that end"),
)
_CLEAR = 2.0  # Standard errors.
_LOOP_CHARACTERS, _LOOP_REPEATS = 30, 2
_REASONING = re.compile(r".*(</think>|\[/THINK\]|<channel\|>|<\|channel\|>final<\|message\|>)", re.DOTALL)
_XML_ARGUMENT = r"<parameter=.*?</parameter>"  # As Qwen3.5 writes a tool call's.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese count by the character.
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")
_JSON = json.JSONDecoder(parse_float=lambda text: int(float(text)) if float(text).is_integer() else float(text))


def of_answer(answer: str, reference: str) -> dict[str, Any]:
    """Reasoning can loop, but only what follows it has to match."""
    final, wanted = (_after_reasoning(text) for text in (answer, reference))
    return {
        "exact_match": list(_parts(final)) == list(_parts(wanted)),
        "overlap": round(_overlap(final, wanted), 4),
        "looped": loops(answer, reference),
    }


def loops(answer: str, reference: str = "") -> bool:
    return _most_repeats(answer) >= _most_repeats(reference) + _LOOP_REPEATS


def _after_reasoning(text: str) -> str:
    reasoning = _REASONING.match(text)
    return text[reasoning.end() :] if reasoning else text


def _parts(text: str) -> Iterator[str]:
    """Yield JSON's objects and lists in one spelling, and the words around them."""
    text = re.sub(rf"(?s)(?:{_XML_ARGUMENT}\s*)+", _sorted_arguments, text)
    done = 0
    for opening in re.finditer(r"[{\[]", text):
        if opening.start() >= done:
            try:
                value, end = _JSON.raw_decode(text, opening.start())
            except (ValueError, RecursionError):
                continue
            yield from text[done : opening.start()].split()
            yield json.dumps(value, sort_keys=True)
            done = end
    yield from text[done:].split()


def _sorted_arguments(run: re.Match[str]) -> str:
    return "".join(sorted(re.findall(_XML_ARGUMENT, run[0], re.DOTALL)))


def _overlap(answer: str, reference: str) -> float:
    """The F1 of their words. Where the reference has none, its symbols count."""
    pattern = _WORD if _WORD.search(reference) else re.compile(r"\S")
    given, wanted = (Counter(pattern.findall(text.casefold())) for text in (answer, reference))
    return 2 * (given & wanted).total() / (given.total() + wanted.total()) if given or wanted else 1.0


def _most_repeats(text: str) -> int:
    text = " ".join(text.split())
    stretches = Counter(text[start : start + _LOOP_CHARACTERS] for start in range(len(text) - _LOOP_CHARACTERS + 1))
    return max(stretches.values(), default=1)


def scored(answers: Answers) -> Answers:
    return [answer for answer in answers if answer.get("reference") is not None]


def means(answers: Answers) -> dict[str, Any]:
    """Return each score's mean, and their `standard_errors`. Return nothing if no answer has a reference."""
    columns = {score.name: [float(answer[score.field]) for answer in scored(answers)] for score in SCORES}
    if not scored(answers):
        return {}
    errors = {name: _standard_error(column) for name, column in columns.items()}
    return {**{name: statistics.fmean(column) for name, column in columns.items()}, "standard_errors": errors}


def _standard_error(values: Sequence[float]) -> float | None:
    return statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None


def gains(answers: Answers, baseline: Answers, score: Score) -> list[float]:
    """Return how much better each scored answer is than the baseline's. Return none if their questions differ."""
    answers, baseline = scored(answers), scored(baseline)
    if [each["reference"] for each in answers] != [each["reference"] for each in baseline]:
        return []
    return [score.sign * (own[score.field] - other[score.field]) for own, other in zip(answers, baseline, strict=True)]


def clear_changes(answers: Answers, baseline: Answers) -> dict[Score, bool]:
    """Return the scores that differ by more than chance, each with whether it is better. This is McNemar's test."""
    changes = {}
    for score in SCORES:
        differences = gains(answers, baseline, score)
        if abs(sum(differences)) > _CLEAR * math.hypot(*differences):
            changes[score] = sum(differences) > 0
    return changes


def is_worse(model: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """The first score that clearly differs decides. If none does, the held-out loss does."""
    for is_better in clear_changes(model.get("answers", []), other.get("answers", [])).values():
        return not is_better
    return not sum(model["loss"].values()) <= sum(other["loss"].values())
