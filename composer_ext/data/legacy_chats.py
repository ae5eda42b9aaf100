"""Chats as release 08af28f read them, so that its runs resume on their own tokens. Do not improve it.

It drops tools, reasoning, weights and labels, and trains on only the last answer if a template rewrites the others.
"""

from __future__ import annotations

import itertools
import json
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from composer_ext.data.records import Record
from composer_ext.data.templating import TEMPLATE_DATE, flag_answer, shortened, up_to_last_answer
from composer_ext.errors import DataError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Messages = list[dict[str, str]]

_LAYOUTS = "messages, prompt and response, instruction and output, real and generated, or chosen and rejected"
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}  # ShareGPT's and Gemini's names.
# The fields that can hold an answer, in order of preference, and for some the field of a worse answer beside it.
_ANSWER_FIELDS = ("real", "chosen", "response", "completion", "output", "answer")
_REJECTED_FIELDS = {"real": "generated", "chosen": "rejected"}
_PROMPT_FIELDS = ("instruction", "prompt", "question", "input")


class Chat(NamedTuple):
    messages: Messages  # Ends with an answer, unless it has none.
    rejected: str | None = None  # A worse answer in place of the last.


def chat_of(record: Record) -> Chat:
    if not isinstance(record.value, dict):
        raise DataError(f"{record.where}: expected a record with {_LAYOUTS}; found {record.value!r:.60}.")
    fields = {str(key).strip().lower(): value for key, value in record.value.items()}
    try:
        chat = _chat(fields)
    except ValueError as error:
        raise DataError(f"{record.where}: {error}") from None
    while chat.messages and chat.messages[-1]["role"] != "assistant":
        chat.messages.pop()
    return chat


def _chat(fields: dict[str, Any]) -> Chat:
    better = next((name for name in _ANSWER_FIELDS if name in fields), None)
    whole = fields.get("messages") or fields.get("conversations")
    if whole is not None and better not in _REJECTED_FIELDS:
        return Chat(_messages(whole, "messages"))
    if better is None:
        raise ValueError(f"expected {_LAYOUTS}. Found: {', '.join(fields) or 'nothing'}.")

    def conversation(name: str) -> Messages:
        answer = _decoded(fields[name])
        turns = _messages(answer, name) if isinstance(answer, list) else [_message("assistant", answer, name)]
        return turns if len(turns) > 1 else _prompt(fields) + turns

    messages = conversation(better)
    worse = _REJECTED_FIELDS.get(better)
    if worse is None or fields.get(worse) in (None, ""):
        return Chat(messages)
    *history, last = conversation(worse)
    if history != messages[:-1] or last["role"] != "assistant" or messages[-1]["role"] != "assistant":
        raise ValueError(f"{better} and {worse} must be one conversation, but for its last answer.")
    return Chat(messages, last["content"])


def _prompt(fields: dict[str, Any]) -> Messages:
    name = next((name for name in _PROMPT_FIELDS if name in fields), None)
    if name is None:
        raise ValueError(f"this answer has no prompt or instruction. Found: {', '.join(fields)}.")
    prompt = _decoded(fields[name])
    if isinstance(prompt, list):
        return _messages(prompt, name)
    message = _message("user", prompt, name)
    if name == "instruction":
        extra = _text(fields.get("input") or fields.get("context"), "input")
        if extra.strip():
            instruction = message["content"]
            message["content"] = f"{instruction}\n\n{extra}" if instruction else extra
    if fields.get("system"):
        return [_message("system", fields["system"], "system"), message]
    return [message]


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def _decoded(value: Any) -> Any:
    """A cell of a CSV file holds its list of messages as JSON."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            found = json.loads(value)
            if found and all(_is_turn(turn) for turn in found):
                return found
    return value


def _messages(value: Any, name: str) -> Messages:
    value = _decoded(value)
    if not isinstance(value, list) or not all(_is_turn(turn) for turn in value):
        raise ValueError(f"{name} must be a list of objects with a role and a content; found {value!r:.60}.")
    messages = []
    for turn in value:
        role = str(turn.get("role", turn.get("from"))).strip().lower()
        content = turn.get("content", turn.get("value"))
        messages.append(_message(_ROLES.get(role, role), content, name))
    return messages


def _message(role: str, content: Any, name: str) -> dict[str, str]:
    return {"role": role, "content": _text(content, name)}


def _text(value: Any, name: str) -> str:
    if isinstance(value, dict | list):
        raise ValueError(f"{name} must hold text; found {value!r:.60}.")
    return "" if value is None else str(value).encode(errors="replace").decode()


def flagged(messages: Messages, tokenizer: PreTrainedTokenizerBase, closers: set[int], length: int) -> list[int]:
    ids: list[int] = []
    for turn in _turns(shortened(messages, length), tokenizer):
        ids += turn["input_ids"] + flag_answer(turn["labels"], tokenizer, closers)
    return up_to_last_answer(ids)


def _turns(messages: Messages, tokenizer: PreTrainedTokenizerBase) -> list[dict[str, list[int]]]:
    """Return the tokens of each answer, as `labels`, and of all between it and the one before, as `input_ids`."""
    render = partial(tokenizer.apply_chat_template, tokenize=False, date_string=TEMPLATE_DATE)
    answers = [position for position, message in enumerate(messages) if message["role"] == "assistant"]
    texts = [(render(messages[:end], add_generation_prompt=True), render(messages[: end + 1])) for end in answers]
    in_order = itertools.pairwise(text for pair in texts for text in pair)
    if not all(longer.startswith(shorter) for shorter, longer in in_order):
        # The template rewrites an answer once another follows it, as Qwen3's does. Only the last can be trained on.
        texts = texts[-1:]
    turns, before = [], ""
    for prompt, whole in texts:
        if not whole.startswith(prompt):
            raise ValueError("its template writes a prompt in two ways. Set tokenizer.kwargs.chat_template.")
        turns.append(tokenizer(text=prompt[len(before) :], text_target=whole[len(prompt) :], add_special_tokens=False))
        before = whole
    return turns
