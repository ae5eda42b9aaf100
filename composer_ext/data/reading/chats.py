"""Read a fine-tuning record, in any of the usual layouts, as a conversation. docs/finetuning.md lists them."""

import os
import re
from dataclasses import dataclass, field
from typing import Any

from composer_ext.data.reading.messages import (
    Turn,
    from_json,
    is_blank,
    is_false,
    is_true,
    text_of,
    tools_of,
    turns_of,
    turns_or_text,
)
from composer_ext.data.reading.records import TEXT_FIELDS, Record
from composer_ext.errors import DataError

_LAYOUTS = "messages, prompt and response, instruction and output, real and generated, or chosen and rejected"
_CONVERSATION_FIELDS = ("messages", "conversations", "conversation")
# The fields of a better answer, each with that of the worse one beside it.
_PAIRS = {
    "real": "generated",
    "chosen": "rejected",
    "chosen_response": "rejected_response",
    "preferred_output": "non_preferred_output",
}
_ANSWER_FIELDS = (*_PAIRS, "response", "completion", "output", "answer", "summary")  # In order of preference.
_PROMPT_FIELDS = ("instruction", "prompt", "question", "query", "article", "input")
# In the order in which they are joined. An instruction comes before what it is about, and a question after.
_PROMPT_PARTS = ("instruction", "article", "context", "prompt", "question", "query", "input")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_LABEL_FIELDS = ("label", "kto_tag")
_REFUSED = {
    **dict.fromkeys(("images", "image", "videos", "video", "audios", "audio"), "only text can be trained on"),
    **dict.fromkeys(("completions", "input_ids"), "give each record one conversation, as text"),
    **dict.fromkeys(("choices", "reflection", "corrected"), "write it into the prompt or the answer"),
}
FIELDS = (
    *("system", "system_prompt", "history", "context", "tools", "functions", "segments", "chat_template_kwargs"),
    *(*_CONVERSATION_FIELDS, *_PROMPT_FIELDS, *_ANSWER_FIELDS, *_PAIRS.values()),
    *(*_REASONING_FIELDS, *_LABEL_FIELDS, *_REFUSED),
)
_SPEAKERS = re.compile(r"\n\n(Human|Assistant):")  # As in Anthropic's HH data.


@dataclass
class Chat:
    turns: list[Turn] = field(default_factory=list)
    rejected: Turn | None = None  # A worse answer in place of the last.
    tools: list[dict[str, Any]] | None = None
    template_options: dict[str, Any] = field(default_factory=dict)
    # In place of turns: texts that are formatted already, and whether to train on each.
    segments: list[tuple[str, bool]] = field(default_factory=list)
    is_marked_bad: bool = False
    unused: list[str] = field(default_factory=list)  # The record's other fields.


class _Fields:
    """A record's fields, by their names in lower case. What is not taken is left over."""

    def __init__(self, record: dict[Any, Any]) -> None:
        self.left = {str(key).strip().lower(): value for key, value in record.items()}
        self.found = ", ".join(self.left) or "nothing"

    def first(self, *names: str) -> str | None:
        """Return the first of these that has a value, or else the first that is there."""
        present = [name for name in names if name in self.left]
        return next((name for name in present if not is_blank(self.left[name])), present[0] if present else None)

    def filled(self, *names: str) -> str | None:
        name = self.first(*names)
        return None if name is None or is_blank(self.left[name]) else name

    def take(self, name: str | None) -> Any:
        return None if name is None else self.left.pop(name, None)

    def text(self, *names: str) -> str:
        name = self.filled(*names)
        return text_of(self.take(name), str(name))


def chat_of(record: Record, labels_are_classes: bool = False) -> Chat:
    if not isinstance(record.value, dict):
        raise DataError(f"{record.where}: expected a record with {_LAYOUTS}; found {record.value!r:.60}.")
    fields = _Fields(record.value)
    try:
        chat = _chat(fields)
        chat.is_marked_bad = _is_marked_bad(fields, labels_are_classes)
    except ValueError as error:
        raise DataError(f"{record.where}: {error}") from None
    # Of a Parquet file, the columns that are not in FIELDS are not read, and so look blank.
    chat.unused = [name for name, value in fields.left.items() if name and (name not in FIELDS or not is_blank(value))]
    chat.unused += [f"{name} (of a turn)" for turn in chat.turns for name in turn.unknown]
    return chat


def is_chat(record: Record) -> bool:
    """For a recipe that also takes plain text. A record that has both is text."""
    names = {str(key).strip().lower() for key in record.value} if isinstance(record.value, dict) else set()
    is_text = record.is_tokenized or not names.isdisjoint(TEXT_FIELDS)
    return not is_text and not names.isdisjoint((*_CONVERSATION_FIELDS, *_ANSWER_FIELDS, "segments"))


def is_prompt(record: Record) -> bool:
    """Whether it asks something, and has no place for an answer to that."""
    fields = _Fields(record.value if isinstance(record.value, dict) else {})
    if record.is_tokenized or fields.first(*TEXT_FIELDS, *_ANSWER_FIELDS, "segments"):
        return False
    if fields.filled(*_CONVERSATION_FIELDS):
        return not any(turn.is_answer for turn in chat_of(record).turns[-1:])
    return fields.first(*_PROMPT_FIELDS) is not None


def with_answer(record: Record, answer: str) -> Record:
    return record._replace(value={**record.value, "response": answer})


def require_pair(record: Record, chat: Chat) -> None:
    """A record whose rejected answer is there, but blank, passes."""
    names = [str(key).strip().lower() for key in record.value]
    if chat.rejected is None and set(names).isdisjoint(_PAIRS.values()):
        raise DataError(
            f"{record.where}: dpo needs a chosen and a rejected answer. Found: {', '.join(names)}.\n"
            "The recipes finetune and spin need only the good answers."
        )


def _chat(fields: _Fields) -> Chat:
    if name := fields.filled(*_REFUSED):
        raise ValueError(f"the field {name} is not supported: {_REFUSED[name]}.")
    if fields.filled("segments"):
        return Chat(segments=_segments(from_json(fields.take("segments"))))
    request = from_json(fields.left.get("input"))
    if fields.filled("preferred_output") and isinstance(request, dict):  # OpenAI keeps messages and tools in there.
        fields.take("input")
        fields.left.update(request)

    chat = Chat()
    chat.turns, chat.rejected = _turns(fields)
    if system := fields.text("system", "system_prompt"):
        if chat.turns and chat.turns[0].message["role"] == "system":
            system = "\n\n".join(dict.fromkeys([system, chat.turns.pop(0).message["content"]]))
        chat.turns.insert(0, Turn.of("system", system, "system"))
    if name := fields.filled("tools", "functions"):
        chat.tools = tools_of(fields.take(name), name)
    if fields.filled("chat_template_kwargs"):
        chat.template_options = from_json(fields.take("chat_template_kwargs"))
        if not isinstance(chat.template_options, dict) or "chat_template" in chat.template_options:
            raise ValueError("chat_template_kwargs must hold keys and values for the template, and no template.")
    if chat.turns and chat.turns[-1].is_answer and fields.filled(*_REASONING_FIELDS):
        chat.turns[-1].message.setdefault("reasoning_content", fields.text(*_REASONING_FIELDS))
    return chat


def _is_marked_bad(fields: _Fields, labels_are_classes: bool) -> bool:
    """A label that is no truth value names a class, and is left unused."""
    names = [name for name in _LABEL_FIELDS if not (labels_are_classes and name == "label")]
    marks = [fields.take(name) for name in names if is_false(fields.left.get(name)) or is_true(fields.left.get(name))]
    return any(map(is_false, marks))


def _turns(fields: _Fields) -> tuple[list[Turn], Turn | None]:
    """Return the conversation, and any worse answer."""
    whole_name, answer_name = fields.filled(*_CONVERSATION_FIELDS), fields.first(*_ANSWER_FIELDS)
    whole = turns_of(fields.take(whole_name), whole_name) if whole_name else []
    ends_in_answer = bool(whole) and whole[-1].is_answer
    if whole and not fields.filled(*_PAIRS) and (ends_in_answer or not fields.filled(*_ANSWER_FIELDS)):
        return whole, None
    if answer_name is None:
        if fields.first(*_CONVERSATION_FIELDS):
            return [], None
        raise ValueError(f"expected {_LAYOUTS}. Found: {fields.found}.")

    worse_name = fields.filled(_PAIRS[answer_name]) if answer_name in _PAIRS else None
    answers = [turns_or_text(fields.take(name), name) for name in (answer_name, worse_name) if name]
    prompt = (whole[:-1] if ends_in_answer else whole) or _prompt(fields)
    if not prompt and len(answers) == 2 and isinstance(answers[0], str) and isinstance(answers[1], str):
        answers = [*_with_shared_start_as_prompt(answers[0], answers[1])]

    def conversation(answer: list[Turn] | str) -> list[Turn]:
        turns = [Turn.of("assistant", answer, answer_name)] if isinstance(answer, str) else answer
        if turns and not turns[0].is_answer:
            return turns
        if not prompt:
            raise ValueError(f"this answer has no prompt or instruction. Found: {fields.found}.")
        return prompt + turns

    better, *others = map(conversation, answers)
    if not others:
        return better, None
    *history, worse = others[0]
    is_alike = [turn.message for turn in history] == [turn.message for turn in better[:-1]]
    if not (is_alike and worse.is_answer and better[-1].is_answer):
        raise ValueError(f"{answer_name} and {worse_name} must be one conversation, but for its last answer.")
    return better, worse


def _prompt(fields: _Fields) -> list[Turn]:
    name = fields.first(*_PROMPT_FIELDS)
    if name is None:
        return []
    history = _history(from_json(fields.take("history")) if fields.filled("history") else [])
    prompt = turns_or_text(fields.take(name), name)
    if not isinstance(prompt, str):
        return history + prompt
    parts = {name: prompt}
    for other in _PROMPT_PARTS:
        if other in _PROMPT_FIELDS[:-1] and not isinstance(turns_or_text(fields.left.get(other), other), str):
            continue
        text = text_of(fields.left.get(other), other) if fields.filled(other) else ""
        # Data sets often have a field that repeats the others, formatted.
        is_repeat = other in _PROMPT_FIELDS[:-1] and (prompt in text or text in prompt)
        if text.strip() and not is_repeat:
            parts[other] = fields.text(other)
    content = "\n\n".join(parts[part] for part in _PROMPT_PARTS if parts.get(part, "").strip())
    return [*history, Turn.of("user", content, name)]


def _history(value: Any) -> list[Turn]:
    """LLaMA-Factory's is a list of pairs of a prompt and its answer."""
    if isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        return [
            Turn.of(role, text, "history")
            for pair in value
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
    return turns_of(value, "history")


def _with_shared_start_as_prompt(better: str, worse: str) -> tuple[list[Turn], list[Turn]]:
    """Read two texts that each hold the prompt and an answer."""

    def transcript(text: str) -> list[Turn]:
        _, *parts = _SPEAKERS.split(text)
        speeches = zip(parts[::2], parts[1::2], strict=True)
        return [
            Turn.of("user" if who == "Human" else "assistant", speech.strip(), "chosen") for who, speech in speeches
        ]

    if _SPEAKERS.match(better) and _SPEAKERS.match(worse):
        return transcript(better), transcript(worse)
    shared = os.path.commonprefix([better, worse])  # noqa: RUF071  Of texts, not paths.
    start = max(shared.rfind(" "), shared.rfind("\n"))
    if start <= 0:
        raise ValueError("chosen and rejected have no prompt beside them, and do not begin with the same one.")
    prompt = Turn.of("user", shared[:start], "chosen")
    first, second = ([prompt, Turn.of("assistant", text[start + 1 :], "chosen")] for text in (better, worse))
    return first, second


def _segments(value: Any) -> list[tuple[str, bool]]:
    if not isinstance(value, list) or not all(
        isinstance(part, dict) and {"label", "text"} <= part.keys() for part in value
    ):
        raise ValueError(f"segments must be a list of objects with a label and a text; found {value!r:.60}.")
    return [(text_of(part["text"], "segments"), not is_false(part["label"])) for part in value]
