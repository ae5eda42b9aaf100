"""The scores of an answer, and when a difference in them is clear."""

import json
import random

import pytest

from composer_ext import scores

CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 1, "b": [2, 3]}}\n</tool_call>'
XML = "<function=f>\n<parameter=a>\n1\n</parameter>\n<parameter=b>\n2\n</parameter>\n</function>"


@pytest.mark.parametrize(
    ("answer", "reference", "is_exact"),
    [
        (" Paris\n", "Paris", True),
        ("paris", "Paris", False),
        ("Paris, I think", "Paris", False),
        ('{"b":2.0,\n "a":"\\u00e9"}', '{"a": "é", "b": 2}', True),
        ('{"a": true}', '{"a": 1}', False),
        ('{"a": "x  y"}', '{"a": "x y"}', False),
        ('{"a": [2, 1]}', '{"a": [1, 2]}', False),
        ('{"a": 1} and more', '{"a": 1}', False),
        ('{"a": 1', '{"a": 1}', False),
        ('<tool_call>{"arguments":{"b":[2,3],"a":1},"name":"f"}</tool_call>', CALL, True),
        (CALL + CALL, CALL, False),
        ("<function=f>\n<parameter=b>\n2\n</parameter>\n<parameter=a>\n1\n</parameter>\n</function>", XML, True),
        ("<think>Is it 3?</think>\n4", "<think>Two and two.</think> 4", True),
        ("<think>4", "<think>Two and two.</think> 4", False),
        pytest.param("[" * 2000, "[]", False, id="nested"),
    ],
)
def test_exact_match(answer, reference, is_exact):
    assert scores.of_answer(answer, reference)["exact_match"] is is_exact


def test_any_spelling_of_some_json_matches_it_and_no_other():
    rng = random.Random(0)

    def value(depth):
        if depth == 0:
            return rng.choice([rng.randrange(9), 0.5, "a {b", "é ]", None, False])
        keys = rng.sample("abcdef", rng.randint(1, 3))
        return rng.choice([{key: value(depth - 1) for key in keys}, [value(depth - 1) for _ in keys]])

    for _ in range(100):
        wanted = value(3)
        spelt = json.dumps(wanted, indent=rng.choice([None, 2]), sort_keys=True, ensure_ascii=rng.random() < 0.5)
        assert scores.of_answer(spelt, json.dumps(wanted))["exact_match"]
        assert not scores.of_answer(json.dumps([wanted]), json.dumps(wanted))["exact_match"]


@pytest.mark.parametrize(
    ("answer", "reference", "overlap"),
    [("The cat, the cat", "the CAT sat", 4 / 7), ("", "a", 0), ("我爱猫", "我爱狗", 2 / 3), ("+", "-", 0), ("", "", 1)],
)
def test_overlap(answer, reference, overlap):
    assert scores.of_answer(answer, reference)["overlap"] == pytest.approx(overlap, abs=1e-4)


def test_an_answer_loops_only_if_it_repeats_more_than_its_reference():
    refrain = "I am polite and consider the sentence. "
    assert scores.of_answer(refrain * 3, "Please pass that.")["looped"]
    assert scores.of_answer("1" * 40, "1")["looped"]
    assert not scores.of_answer(refrain * 2, "Please pass that.")["looped"]
    assert not scores.of_answer(refrain * 4, refrain * 4)["looped"]


def model(right, loss, count=20):
    answers = [
        {"reference": "yes", "stopped": True, **scores.of_answer("yes" if number in right else "no", "yes")}
        for number in range(count)
    ]
    return {"answers": answers, "loss": {"all": loss}}


def test_clear_answers_overrule_the_loss_and_chance_does_not():
    source = model(range(6), loss=2.0)
    assert scores.is_worse(model([], loss=1.0), source) and not scores.is_worse(source, model([], loss=1.0))
    assert not scores.is_worse(model(range(4), loss=1.0), source) and scores.is_worse(model(range(8), 3.0), source)
    assert not scores.is_worse(model([], loss=1.0, count=19), source)  # It was asked other questions.


def test_models_that_are_as_good_are_seldom_told_apart():
    rng = random.Random(0)
    drawn = [model({number for number in range(100) if rng.random() < 0.6}, 1.0, 100)["answers"] for _ in range(200)]
    told_apart = sum(bool(scores.clear_changes(one, other)) for one, other in zip(drawn[::2], drawn[1::2], strict=True))
    assert told_apart <= 10
