"""Nothing in a record vanishes: it is used, refused by name, or listed."""

import csv
import json

import pytest
import torch

from composer_ext.data.reading.messages import turns_of
from composer_ext.errors import DataError
from tests.data.test_examples import answers, prepared, turns
from tests.support.data import file_of, first_domain
from tests.support.models import questions, save_model, tiny_model, tiny_tokenizer, write_records
from tests.support.ranks import on_ranks
from tests.support.recipes import said_by, summary, tiny

# In the manner of this year's templates: it has tools, and shows reasoning only after the last question.
RICH = """
{%- if tools %}{{ 'tools: ' + tools | map(attribute='function.name') | join(' ') + '\\n' }}{% endif %}
{%- set last = namespace(question=0) %}
{%- for turn in messages %}{% if turn.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}{% endfor %}
{%- for message in messages %}
{{- message.role + ': ' }}
{%- if message.reasoning_content and loop.index0 > last.question %}({{ message.reasoning_content }}){% endif %}
{{- message.content }}
{%- for call in message.tool_calls or [] %}{{ '#' + call.function.name + call.function.arguments | tojson }}{% endfor %}
{{- '<eos>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'assistant: ' }}{% endif %}"""
FUNCTION = {"name": "add", "parameters": {"type": "object"}}
CALL = {"name": "add", "arguments": {"a": 1}}
WITH_A_CALL = (
    'tools: add\nsystem: Be brief.<eos>user: Sum?<eos>assistant: [#add{"a": 1}<eos>]'
    "tool: 3<eos>assistant: [It is 3.<eos>]"
)


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def share(*pairs):
    return [{"from": role, "value": value} for role, value in pairs]


@pytest.fixture
def rich():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = RICH
    return tokenizer


def marked(example, tokenizer):
    """Return an example's text, with brackets around what is trained on."""
    text, inside = "", False
    for id_, is_answer in zip(example.ids, example.is_answer, strict=True):
        text += {(False, True): "[", (True, False): "]"}.get((inside, bool(is_answer)), "") + tokenizer.decode(id_)
        inside = bool(is_answer)
    return text + "]"


def read(record, tokenizer, folder, suffix="jsonl"):
    for name in ("train", "val"):
        path = write_records(folder / f"{name}.{suffix}", [record])
        if suffix != "jsonl":
            row = [value if isinstance(value, str) else json.dumps(value) for value in record.values()]
            with path.open("w", newline="") as file:
                csv.writer(file, delimiter="\t" if suffix == "tsv" else ";").writerows([map(str.upper, record), row])
    return first_domain(folder, tokenizer, 400, 0, "chats").train


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "tsv"])
@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (
            {
                "tools": [{"type": "function", "function": FUNCTION}],
                "messages": [
                    say("developer", "Be brief."),
                    say("user", [{"type": "text", "text": "Sum?"}]),
                    say("assistant", None, tool_calls=[{"id": "c", "function": {**CALL, "arguments": '{"a": 1}'}}]),
                    say("tool", "3", tool_call_id="c"),
                    say("assistant", "It is 3."),
                ],
            },
            WITH_A_CALL,
        ),
        (
            {
                "system": "Be brief.",
                "tools": json.dumps([FUNCTION]),
                "conversations": share(
                    ("human", "Sum?"), ("function_call", json.dumps(CALL)), ("observation", "3"), ("gpt", "It is 3.")
                ),
            },
            WITH_A_CALL,
        ),
        (
            {
                "functions": [FUNCTION],
                "prompt": [say("system", "Be brief."), say("user", "Sum?")],
                "completion": [
                    say("assistant", "", function_call=CALL),
                    say("function", 3),
                    say("assistant", "It is 3."),
                ],
            },
            WITH_A_CALL,
        ),
        *(
            (
                {"messages": [say("user", "a"), say("assistant", "b", **mark), *turns("c", "d")]},
                "user: a<eos>assistant: b<eos>user: c<eos>assistant: [d<eos>]",
            )
            for mark in ({"weight": 0}, {"training": False})
        ),
        ({"messages": turns("a", " ", "c", "d")}, "user: a<eos>assistant:  <eos>user: c<eos>assistant: [d<eos>]"),
        ({"messages": turns("a", "b", "c", "")}, "user: a<eos>assistant: [b<eos>]"),
        ({"messages": [say("user", "a"), say("assistant", "b", thinking="r")]}, "user: a<eos>assistant: [(r)b<eos>]"),
        ({"question": "a", "reasoning": "r", "answer": "b"}, "user: a<eos>assistant: [(r)b<eos>]"),
        ({"context": "x", "question": "a", "answer": "b"}, "user: x\n\na<eos>assistant: [b<eos>]"),
        ({"prompt": "a", "input": "x", "output": "b"}, "user: a\n\nx<eos>assistant: [b<eos>]"),
        (
            {"instruction": "a", "context": "x", "input": "y", "output": "b"},
            "user: a\n\nx\n\ny<eos>assistant: [b<eos>]",
        ),
        (
            {"instruction": "c", "input": "", "output": "d", "history": [["a", "b"]], "kto_tag": True},
            "user: a<eos>assistant: [b<eos>]user: c<eos>assistant: [d<eos>]",
        ),
        ({"prompt": "a", "response": '{"from": "Oban"}'}, 'user: a<eos>assistant: [{"from": "Oban"}<eos>]'),
        (
            {"prompt": "a", "segments": [{"label": False, "text": "a:"}, {"label": True, "text": "b<eos>"}]},
            "a:[b<eos>]",
        ),
    ],
)
def test_the_whole_record_reaches_the_template(record, expected, suffix, rich, tmp_path):
    [example] = list_of(read(record, rich, tmp_path, suffix))
    assert marked(example, rich) == expected


def list_of(rows):
    return [rows[index] for index in range(len(rows))]


@pytest.mark.parametrize(
    "record",
    [
        {
            "conversations": share(("human", "a b")),
            "chosen": share(("gpt", "c"))[0],
            "rejected": share(("gpt", "d"))[0],
        },
        {"messages": turns("a b"), "chosen": say("assistant", "c"), "rejected": say("assistant", "d")},
        {"messages": turns("a b", "c"), "prompt": "a b", "chosen": turns("a b", "c"), "rejected": turns("a b", "d")},
        {
            "input": {"messages": turns("a b")},
            "preferred_output": [say("assistant", "c")],
            "non_preferred_output": [say("assistant", "d")],
        },
        {"instruction": "a b", "chosen_response": "c", "rejected_response": "d"},
        {"input": "a b", "chosen": "c", "rejected": "d"},
        {"chosen": "a b c", "rejected": "a b d"},
        {"chosen": "\n\nHuman: a b\n\nAssistant: c", "rejected": "\n\nHuman: a b\n\nAssistant: d"},
    ],
)
def test_every_layout_of_a_pair(record, rich, tmp_path):
    [example] = list_of(read(record, rich, tmp_path))
    assert (marked(example, rich), rich.decode(example.rejected)) == ("user: a b<eos>assistant: [c<eos>]", "d<eos>")


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ({"images": ["a.png"]}, "the field images is not supported"),
        ({"completions": ["step"], "labels": [True]}, "the field completions"),
        ({"choices": ["x", "y"]}, "the field choices"),
        ({"messages": [say("user", [{"type": "image_url"}]), say("assistant", "b")]}, "of type 'image_url'"),
        ({"messages": [say("user", "a"), say("assistant", "b", weight=0.5)]}, "weight must be 0 or 1"),
        ({"messages": [say("user", "a"), say("assistant", "b", train_detail=[{}])]}, "train_detail"),
        ({"messages": share(("human", "a"), ("function_call", "add(1)"))}, "a tool call must have a name"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "and no template"),
        ({"tools": "add"}, "tools must be a list"),
    ],
)
def test_what_cannot_be_used_is_refused_by_name(extra, words, rich, tmp_path):
    with pytest.raises(DataError, match=f"train.jsonl, line 1: .*{words}"):
        read({"messages": turns("a", "b"), **extra}, rich, tmp_path)


def test_a_template_without_tools_or_reasoning_gets_them_as_text(tokenizer, tmp_path):
    answer = say("assistant", "", tool_calls=[CALL], reasoning_content="r")
    rows = read({"tools": [FUNCTION], "messages": [say("user", "a"), answer]}, tokenizer, tmp_path)
    assert (
        answers(rows[0], tokenizer) == f"<think>\nr\n</think>\n\n<tool_call>\n{json.dumps(CALL)}\n</tool_call>\n<eos>"
    )
    assert tokenizer.decode(rows[0].ids).startswith('system: <tools>\n{"type": "function", "function": {"name": "add"')
    assert {"written_out/tools", "written_out/tool calls", "written_out/reasoning"} <= file_of(rows).counts.keys()


def reasoned(number):
    answer = [say("assistant", text, reasoning_content="r") for text in "bd"]
    return {"messages": [say("user", f"a{number}"), answer[0], say("user", "c"), answer[1]]}


def test_every_answer_is_trained_on_where_a_template_rewrites_the_earlier(rich, tmp_path):
    assert [marked(example, rich) for example in list_of(read(reasoned(0), rich, tmp_path))] == [
        "user: a0<eos>assistant: [(r)b<eos>]",
        "user: a0<eos>assistant: b<eos>user: c<eos>assistant: [(r)d<eos>]",
    ]


def test_a_conversation_that_makes_two_examples_is_held_out_whole(rich, tmp_path):
    domain = prepared(write_records(tmp_path / "a.jsonl", map(reasoned, range(60))), rich)
    trained, held_out = (
        {rich.decode(example.ids).partition("<eos>")[0] for example in list_of(rows)}
        for rows in (domain.train, domain.held_out)
    )
    assert held_out and trained.isdisjoint(held_out) and len(domain.train) + len(domain.held_out) == 120


def test_a_run_says_what_became_of_the_data_and_its_model_stops(tmp_path):
    tokenizer, model = tiny_tokenizer(), tiny_model(vocab_size=310)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<end>"]})
    tokenizer.chat_template = tokenizer.chat_template.replace("{{ message.content }}", "{{ message.content }}<end>")
    end = tokenizer.convert_tokens_to_ids("<end>")
    with torch.no_grad():
        model.lm_head.weight[end:] = model.lm_head.weight[end]
    source = save_model(tmp_path / "source")
    for part in (model, tokenizer):
        part.save_pretrained(source)
    odd = [{"messages": turns("a", "wrong"), "label": False}, {"messages": turns("a", "", "c", "d"), "id": 1}]
    write_records(tmp_path / "chats" / "mine.jsonl", [*({**record, "id": 2} for record in questions(20)), *odd])
    write_records(tmp_path / "chats" / "chat_test.jsonl", questions(3, seed=1))
    (tmp_path / "chats" / "more.jsonl").touch()

    command = tiny(
        "finetune", source, tmp_path / "chats", tmp_path / "run", "max_duration=1ba", "model.peft_config.r=2"
    )
    [(code, output)] = on_ranks(1, said_by, command)
    assert code == 0, output
    for line in (
        "Domain chats: 21 sequences to train on, from mine.jsonl, more.jsonl; 3 held out, from chat_test.jsonl.",
        "1 file(s) had nothing to train on",
        "1 example(s) have a false label",
        "These fields of the records are not used: id.",
        "never learned to close an answer, so the rows of <end> are trained too",
    ):
        assert output.count(line) == 1, line
    assert summary(tmp_path / "run")["examples"] == {
        "read": 25,
        "truncated": 0,
        "dropped": 0,
        "marked_bad": 1,
        "empty_answers": 1,
    }
    settings = json.loads((tmp_path / "run" / "huggingface" / "generation_config.json").read_text())
    assert {end, tokenizer.eos_token_id} <= set(settings["eos_token_id"])


def test_typed_parts_read_like_the_fields_of_a_turn():
    """LLaMA-Factory's newer layout."""
    call = {"name": "add", "arguments": {"a": 1}}
    parts = [("reasoning", "r"), ("text", "b"), ("tool_call", json.dumps(call)), ("tool_call", json.dumps(call))]
    typed = [say("assistant", [{"type": kind, "value": value} for kind, value in parts])]
    plain = [say("assistant", "b", reasoning_content="r", tool_calls=[call, call])]
    assert turns_of(typed, "messages") == turns_of(plain, "messages")
    with pytest.raises(ValueError, match="a part with no text or value"):
        turns_of([say("user", [{"type": "text", "words": "a"}])], "messages")
