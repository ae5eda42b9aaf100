"""On any template, an answer follows the tokens that generation gives it, ends in a stop, and loses nothing."""

import json
import random
from collections import Counter
from unittest.mock import patch

import pyarrow
import pyarrow.parquet
import pytest

from composer_ext.data.reading.chats import chat_of
from composer_ext.data.reading.records import Record
from composer_ext.data.tokenizing.formatter import Formatter
from composer_ext.data.tokenizing.templating import Template
from composer_ext.errors import DataError
from tests.data.test_chats import list_of, marked, say
from tests.data.test_examples import turns
from tests.support.data import file_of, first_domain
from tests.support.models import save_model, write_records
from tests.support.ranks import on_ranks
from tests.support.recipes import run_all, tiny
from tests.support.templates import KINDS, TAGS, chat_tokenizer, exchanges, prompt_ids

AS_OBJECT = "{{ call.function.arguments | tojson }}"
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}]


def template(
    among="messages",
    header="<{{ turn.role }}>",
    text="{{ turn.content }}",
    calls="turn.tool_calls or []",
    arguments=AS_OBJECT,
    closer="<end>",
    start="",
    opening="<assistant>",
    ending=None,
):
    listing = "{% for call in " + calls + " %}<call>{{ call.function.name }}" + arguments + "</call>{% endfor %}"
    ending = "{% if add_generation_prompt %}" + opening + "{% endif %}" if ending is None else ending
    return start + "{% for turn in " + among + " %}" + header + text + listing + closer + "{% endfor %}" + ending


def calling(*places, text=""):
    calls = [{"type": "function", "function": {"name": "tide", "arguments": place}} for place in places]
    return say("assistant", text, tool_calls=calls)


OBAN = {"port": "Oban"}
CALL = '<call>tide{"port": "Oban"}</call>'
WITH_TOOL = [say("user", "a"), calling(OBAN), say("tool", "high"), say("assistant", "b")]
REASONING = "{% if turn.reasoning_content %}<think>{{ turn.reasoning_content }}</think>{% endif %}{{ turn.content }}"
THINKING = template(text=REASONING, opening="<assistant><think>")
DROPS_THINKING = template(text="{{ turn.content.split('</think>')[-1] }}", opening="<assistant><think>{{ '\n' }}")
SWITCHED = template(text=REASONING, opening="<assistant><think>{{ '' if enable_thinking else '</think>' }}")
MOVING_SYSTEM = "{{ messages[0].content + ' ' if loop.last and turn.role == 'user' and messages[0].role == 'system' }}"
MOVED = template(among="messages if turn.role != 'system'", text=MOVING_SYSTEM + "{{ turn.content }}")
TWO_CLOSERS = template(closer="{{ '<wait>' if turn.tool_calls else '<end>' }}")
REASONED = [say("user", "a"), say("assistant", "b", reasoning_content="r")]


def read(record, tokenizer, folder, reads="chats"):
    for name in ("train", "val"):
        write_records(folder / f"{name}.jsonl", [record if isinstance(record, dict) else {"messages": record}])
    return first_domain(folder, tokenizer, 4000, 0, reads).train


CASES = {
    "a header always ends it": (
        template(ending="<assistant>"),
        WITH_TOOL,
        [f"<user>a<end><assistant>[{CALL}<end>]<tool>high<end><assistant>[b<end>]"],
    ),
    "that header has a token of its own": (
        template(header="<start>{{ turn.role }}:", ending="<start>assistant:"),
        turns(*"abcd"),
        ["<start>user:a<end><start>assistant:[b<end>]<start>user:c<end><start>assistant:[d<end>]"],
    ),
    "the end of text always ends it": (
        template(ending="{{ '<assistant>' if add_generation_prompt else '<eos>' }}"),
        turns(*"abcd"),
        ["<user>a<end><assistant>[b<end>]<user>c<end><assistant>[d<end>]"],
    ),
    "the last turn closes otherwise": (
        template(closer="{{ '<wait>' if loop.last and turn.role == 'assistant' else '<end>' }}"),
        turns(*"abcd"),
        ["<user>a<end><assistant>[b<wait>]", "<user>a<end><assistant>b<end><user>c<end><assistant>[d<wait>]"],
    ),
    "turns stay open": (
        template(closer=""),
        [*WITH_TOOL, say("user", "c"), calling(OBAN)],
        [f"<user>a<assistant>[{CALL}<tool>]high<assistant>[b<user>]c<assistant>[{CALL}<tool>]"],
    ),
    "no token is special": (
        template(header="{{ turn.role }}:", closer=";", opening="assistant:"),
        turns(*"abcd"),
        ["user:a;assistant:[b;<eos>]", "user:a;assistant:b;user:c;assistant:[d;<eos>]"],
    ),
    "the system prompt moves": (
        MOVED,
        [say("system", "s"), *turns(*"abcd")],
        ["<user>s a<end><assistant>[b<end>]", "<user>a<end><assistant>b<end><user>s c<end><assistant>[d<end>]"],
    ),
    "it has no system role": (
        template(among="messages if turn.role != 'system'"),
        [say("system", "s"), *turns(*"ab")],
        ["<user>s\n\na<end><assistant>[b<end>]"],
    ),
    "it has no tool role": (
        template(among="messages if turn.role != 'tool'"),
        WITH_TOOL,
        [f"<user>a<end><assistant>[{CALL}<end>]<user><tool_response>\nhigh\n</tool_response><end><assistant>[b<end>]"],
    ),
    "it looks for tools in a turn": (
        template(text="{{ turn.content }}{{ turn.tools or '' }}"),
        {"messages": turns(*"ab"), "tools": TOOLS},
        [f"<system><tools>\n{json.dumps(TOOLS[0])}\n</tools><end><user>a<end><assistant>[b<end>]"],
    ),
    **{
        f"{given!r} through {arguments}": (
            template(arguments=arguments),
            [say("user", "a"), calling(given)],
            [f"<user>a<end><assistant>[{CALL}<end>]"],
        )
        for given in (OBAN, json.dumps(OBAN))
        for arguments in (AS_OBJECT, "{{ call.function.arguments }}", "{{ '' + call.function.arguments }}")
    },
    "its prompt opens reasoning": (THINKING, turns("a", "<b>"), ["<user>a<end><assistant><think>[</think><b><end>]"]),
    "it drops reasoning": (DROPS_THINKING, REASONED, ["<user>a<end><assistant><think>\n[r\n</think>\n\nb<end>]"]),
    "it drops tags in the text": (
        DROPS_THINKING,
        turns("a", "<think>r</think>b"),
        ["<user>a<end><assistant><think>\n[r</think>b<end>]"],
    ),
    "reasoning is off unless asked for": (SWITCHED, REASONED, ["<user>a<end><assistant><think>[r</think>b<end>]"]),
    "the answer ends in a stop already": (template(), turns("a", "b<eos>"), ["<user>a<end><assistant>[b<eos>]"]),
}


@pytest.mark.parametrize(("source", "record", "expected"), CASES.values(), ids=CASES)
def test_what_is_trained(source, record, expected, tmp_path):
    tokenizer = chat_tokenizer(source)
    assert [marked(example, tokenizer) for example in list_of(read(record, tokenizer, tmp_path))] == expected


@pytest.mark.parametrize(
    ("source", "record", "words"),
    [
        (template(calls="(turn.tool_calls or [])[:1]"), [say("user", "a"), calling(OBAN, OBAN)], "tool call 2 of 2"),
        (
            template(text="{{ '' if turn.tool_calls else turn.content }}"),
            [say("user", "a"), calling(OBAN, text="b")],
            "the text beside a tool call",
        ),
        (MOVED, [*turns(*"ab"), say("system", "s"), *turns(*"cd")], "a turn of the role system"),
        (template(), turns("a", "b<end>c"), "the token <end> inside it"),
        (template(header="<{{ turn.role }}>=", opening="<start>"), turns(*"ab"), "begins an answer in two ways"),
    ],
)
def test_what_would_be_lost_is_refused_by_name(source, record, words, tmp_path):
    with pytest.raises(DataError, match=f"train.jsonl, line 1: .*{words}"):
        read(record, chat_tokenizer(source), tmp_path)


def test_a_rejected_answer_is_whole_though_only_the_other_reasons(tmp_path):
    tokenizer = chat_tokenizer(THINKING)
    record = {"prompt": "a", "chosen": REASONED[1:], "rejected": [say("assistant", "not at all")]}
    [example] = list_of(read(record, tokenizer, tmp_path, "pairs"))
    assert marked(example, tokenizer) == "<user>a<end><assistant><think>[r</think>b<end>]"
    assert tokenizer.decode(example.rejected) == "</think>not at all<end>"
    with pytest.raises(DataError, match="line 1: .*need different prompts"):
        read(record, chat_tokenizer(SWITCHED), tmp_path, "pairs")


@pytest.mark.parametrize("kind", KINDS)
def test_an_answer_has_the_tokens_of_the_whole_text(kind, tmp_path):
    tokenizer = chat_tokenizer(template(header="<{{ turn.role }}>=", opening="<assistant>="), kind)
    messages = turns("a dog", "Yes", "my owl", "No")
    [example] = list_of(read(messages, tokenizer, tmp_path))
    assert example.ids.tolist() == tokenizer(tokenizer.apply_chat_template(messages, tokenize=False))["input_ids"]


def test_parquet_adds_no_arguments_of_other_rows(tmp_path):
    tokenizer = chat_tokenizer(template())
    records = [{"messages": [say("user", "a"), calling(place)]} for place in (OBAN, {"day": "Monday"})]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    paths = tmp_path / "a.parquet", write_records(tmp_path / "a.jsonl", records)
    assert len({first_domain(path, tokenizer, 200, 0, "chats").train.digest for path in paths}) == 1


def test_the_export_stops_at_every_closer_that_was_trained(tmp_path):
    source, tokenizer = save_model(tmp_path / "source"), chat_tokenizer(TWO_CLOSERS)
    tokenizer.save_pretrained(source)
    records = [{"messages": [say("user", f"a{number}"), *WITH_TOOL[1:]]} for number in range(8)]
    data = write_records(tmp_path / "a.jsonl", records)
    on_ranks(1, run_all, tiny("finetune", source, data, tmp_path / "run", "max_duration=1ba"))
    stops = json.loads((tmp_path / "run" / "huggingface" / "generation_config.json").read_text())["eos_token_id"]
    assert set(tokenizer.convert_tokens_to_ids(["<eos>", "<end>", "<wait>"])) <= set(stops)


def random_template(rng):
    opening = rng.choice(["<assistant>", "<assistant>{{ '\n' }}", "<assistant> ", "<start>assistant:", "assistant: "])
    text = rng.choice(["{{ turn.content }}", "{{ turn.content | trim }}", REASONING])
    closer = rng.choice(["<end>", "<end>{{ '\n' }}", " <eos>", "", "{{ '<wait>' if turn.tool_calls else '<end>' }}"])
    moves, thinks = rng.random() < 0.3, text == REASONING and rng.random() < 0.5
    return template(
        among="messages if turn.role != 'system'" if moves else "messages",
        header=opening.replace("assistant", "{{ turn.role }}"),
        text=MOVING_SYSTEM * moves + text,
        arguments=rng.choice([AS_OBJECT, "{{ call.function.arguments | tojson(indent=1) }}"]),
        closer=closer,
        start=rng.choice(["", "<eos>", "{{ tools | tojson if tools }}"]),
        opening=opening + "<think>" * thinks,
        ending=opening if not thinks and not moves and rng.random() < 0.25 else None,
    )


def random_chat(rng):
    def words():
        return " ".join(rng.choices(["the", "cat", "Owl", "7", "{b}", "a\n\nthe"], k=rng.randint(1, 4)))

    messages = [say("system", words())] * rng.randint(0, 1)
    for _ in range(rng.choice([1, 2, 3, 20])):
        messages.append(say("user", words()))
        if rng.random() < 0.3:
            calls = calling(*({"port": f"P{rng.randrange(99)}"} for _ in range(rng.randint(1, 2))))
            messages += [calls, *(say("tool", words()) for _ in calls["tool_calls"])]
        messages.append(say("assistant", words()))
    return messages


@pytest.mark.parametrize("seed", range(90))
def test_the_rule_holds_for_generated_templates_tokenizers_and_chats(seed, tmp_path):
    rng = random.Random(seed)
    tokenizer, messages = chat_tokenizer(random_template(rng), KINDS[seed % 3]), random_chat(rng)
    rows = read(messages, tokenizer, tmp_path)
    trained = [pair for example in list_of(rows) for pair in exchanges(example)]
    stops = {int(key.partition("/")[2]) for key in file_of(rows).counts if key.startswith("closers/")}
    positions = [position for position, message in enumerate(messages) if message["role"] == "assistant"]
    for position, (prompt, answer) in zip(positions, trained, strict=True):
        assert prompt == prompt_ids(tokenizer, messages[:position])
        assert answer[-1] in stops and answer[-1] < len(TAGS) and stops.isdisjoint(answer[:-1])
        text = tokenizer.decode(prompt + answer).removeprefix(tokenizer.decode(prompt)).removeprefix("</think>")
        message = messages[position]
        assert text.startswith(message["content"]) or (seed % 3 == 2 and text.startswith(" " + message["content"]))
        assert all(call["function"]["arguments"]["port"] in text for call in message.get("tool_calls", ()))
        assert "assistant" not in text


@pytest.mark.parametrize("source", [template(), template(closer="")], ids=["closed", "open"])
def test_the_work_grows_in_step_with_the_turns(source):
    def rendered_messages(answers):
        chat = chat_of(Record("", {"messages": turns(*map(str, range(2 * answers)))}))
        with patch.object(Template, "whole", autospec=True, side_effect=Template.whole) as whole:
            [_] = Formatter(chat_tokenizer(source), 1 << 20).sequences(chat, Counter())
        return sum(len(call.args[1]) for call in whole.call_args_list)

    assert rendered_messages(400) < 12 * rendered_messages(40)
