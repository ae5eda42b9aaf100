"""Read a fine-tuning record, in any of the usual layouts, as a conversation."""

import json
from contextlib import suppress
from typing import Any, NamedTuple

from composer_ext.data.records import Record
from composer_ext.errors import DataError

Messages = list[dict[str, str]]

_LAYOUTS = "messages, prompt and response, instruction and output, real and generated, or chosen and rejected"
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}  # ShareGPT's and Gemini's names.
# The fields of an answer, and of a worse answer beside it.
_ANSWERS = {"real": "generated", "chosen": "rejected", "response": "", "completion": "", "output": "", "answer": ""}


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
    better = next((name for name in _ANSWERS if name in fields), None)
    whole = fields.get("messages") or fields.get("conversations")
    if whole is not None and not _ANSWERS.get(better or ""):
        return Chat(_messages(whole, "messages"))
    if better is None:
        raise ValueError(f"expected {_LAYOUTS}. Found: {', '.join(fields) or 'nothing'}.")

    def conversation(name: str) -> Messages:
        answer = _decoded(fields[name])
        turns = _messages(answer, name) if isinstance(answer, list) else [_message("assistant", answer, name)]
        return turns if len(turns) > 1 else _prompt(fields) + turns

    messages, worse = conversation(better), _ANSWERS[better]
    if fields.get(worse) in (None, "") or not worse:
        return Chat(messages)
    *history, last = conversation(worse)
    if history != messages[:-1] or {last["role"], messages[-1]["role"]} != {"assistant"}:
        raise ValueError(f"{better} and {worse} must be one conversation, but for its last answer.")
    return Chat(messages, last["content"])


def _prompt(fields: dict[str, Any]) -> Messages:
    name = next((name for name in ("instruction", "prompt", "question", "input") if name in fields), None)
    if name is None:
        raise ValueError(f"this answer has no prompt or instruction. Found: {', '.join(fields)}.")
    if isinstance(prompt := _decoded(fields[name]), list):
        return _messages(prompt, name)
    message = _message("user", prompt, name)
    if name == "instruction" and (extra := _text(fields.get("input") or fields.get("context"), "input")).strip():
        message["content"] = "\n\n".join(filter(None, (message["content"], extra)))
    return [_message("system", fields["system"], "system"), message] if fields.get("system") else [message]


def _decoded(value: Any) -> Any:
    """A cell of a CSV file holds its list of messages as JSON."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            found = json.loads(value)
            if found and all(isinstance(turn, dict) and {"role", "from"} & turn.keys() for turn in found):
                return found
    return value


def _messages(value: Any, name: str) -> Messages:
    value = _decoded(value)
    if not isinstance(value, list) or not all(
        isinstance(turn, dict) and {"role", "from"} & turn.keys() for turn in value
    ):
        raise ValueError(f"{name} must be a list of objects with a role and a content; found {value!r:.60}.")
    roles = [str(turn.get("role", turn.get("from"))).strip().lower() for turn in value]
    return [
        _message(_ROLES.get(role, role), turn.get("content", turn.get("value")), name)
        for role, turn in zip(roles, value, strict=True)
    ]


def _message(role: str, content: Any, name: str) -> dict[str, str]:
    return {"role": role, "content": _text(content, name)}


def _text(value: Any, name: str) -> str:
    if isinstance(value, dict | list):
        raise ValueError(f"{name} must hold text; found {value!r:.60}.")
    return "" if value is None else str(value).encode(errors="replace").decode()
