"""Models' generated answers, for the results table and the report: their scores, and the worst of them."""

from collections.abc import Iterator, Mapping
from typing import Any

from composer_ext import scores

Model = Mapping[str, Any]


def figures(model: Model) -> dict[str, str]:
    count = len(scores.scored(model.get("answers", [])))
    if not count:
        return {}
    cells = {}
    for score in scores.SCORES:
        error = model["standard_errors"][score.name]
        cells[score.label] = f"{model[score.name]:.1%}" + ("" if error is None else f" +-{100 * error:.1f}")
    return {**cells, "prompts": f"{count:,}"}


def regressions(models: Mapping[str, Model], first: Model, name_of_first: str) -> Iterator[str]:
    """Yield a sentence for each model that answers clearly worse than the first."""
    for name, model in models.items():
        changes = scores.clear_changes(model.get("answers", []), first.get("answers", []))
        worse = [score for score, is_better in changes.items() if not is_better]
        if worse:
            listed = ", ".join(f"{each.label} {model[each.name]:.1%} against {first[each.name]:.1%}" for each in worse)
            yield f"{name} answers clearly worse than {name_of_first}: {listed}."


def samples(models: Mapping[str, Model], most: int) -> list[tuple[str, dict[str, str]]]:
    """Return prompts, each with its answers by model: all that have no reference, and the `most` worst regressions."""
    answers = {name: model["answers"] for name, model in models.items() if model.get("answers")}
    unscored: dict[str, dict[str, str]] = {}
    for name, own in answers.items():
        for answer in own:
            if answer.get("reference") is None:
                unscored.setdefault(answer["prompt"], {})[name] = _text(answer)
    return [*unscored.items(), *_worst({name: scores.scored(own) for name, own in answers.items()})[:most]]


def _worst(answers: Mapping[str, scores.Answers]) -> list[tuple[str, dict[str, str]]]:
    """They are ranked by what the result and its exports lost against the first model. Ties go by what they scored."""
    first = next(filter(None, answers.values()), [])
    paired = {name: own for name, own in answers.items() if scores.gains(own, first, scores.SCORES[0])}
    later = [name for name in list(paired)[1:] if name not in ("cut", "discarded") and not name.startswith("source in")]
    judged = [paired[name] for name in later or list(paired)[-1:]]
    gains = [scores.gains(own, first, score) for own in judged for score in scores.SCORES]

    def rank(number: int) -> tuple[float, float]:
        return sum(each[number] for each in gains), sum(own[number]["overlap"] for own in judged)

    return [
        (
            first[number]["prompt"],
            {"reference": first[number]["reference"], **{name: _text(own[number]) for name, own in paired.items()}},
        )
        for number in sorted(range(len(first)), key=rank)
    ]


def _text(answer: Mapping[str, Any]) -> str:
    return answer["answer"] + ("" if answer["stopped"] else "...")
