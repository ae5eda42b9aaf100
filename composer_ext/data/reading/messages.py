"""Read turns and tools, however a data set spells them, as chat templates take them. Mistakes raise ValueError."""

import ast
import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
_CONTENT = ("content", "value", "refusal")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_WEIGHTS = ("weight", "train", "training", "loss")
_PASSED_ON = ("name", "tool_call_id")
_KNOWN = ("role", "from", "tool_calls", "function_call", *_CONTENT, *_REASONING, *_WEIGHTS, *_PASSED_ON)
_PART_TYPES = {
    **dict.fromkeys(("text", "input_text", "output_text", "refusal"), "text"),
    **dict.fromkeys(("reasoning", "thinking"), "reasoning"),
    "tool_call": "tool_call",
}
_PYTHON_TURNS = re.compile(r"\s*\[?\{'(role|from|content|value)': ")
_REFUSED = dict.fromkeys(("train_detail", "training_detail"), "a turn is trained whole or not at all")


class Turn(NamedTuple):
    message: Message
    is_context: bool = False  # The data says not to train on it.
    unknown: tuple[str, ...] = ()  # Its fields that mean nothing here.

    @classmethod
    def of(cls, role: str, content: Any, field: str) -> "Turn":
        return cls({"role": role, "content": text_of(content, field)})

    @property
    def is_answer(self) -> bool:
        return bool(self.message["role"] == "assistant")

    @property
    def is_empty(self) -> bool:
        return not (self.message["content"].strip() or self.message.get("tool_calls"))

    @property
    def is_empty_question(self) -> bool:
        return self.is_empty and self.message["role"] in ("user", "system")


def is_blank(value: Any) -> bool:
    """Tables give every record every column, and fill the gaps with one of these."""
    return value is None or value in ("", "[]", [], {})


def is_false(value: Any) -> bool:
    return str(value).strip().lower() in ("false", "0", "0.0")


def is_true(value: Any) -> bool:
    return str(value).strip().lower() in ("true", "1", "1.0")


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def from_json(value: Any) -> Any:
    """A table's cell holds a list or an object as JSON, or from pandas as Python prints it."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            # An array of objects is printed with line ends for commas.
            return json.loads(json.dumps(ast.literal_eval(value.strip().replace("}\n {", "}, {"))))
    return value


def turns_or_text(value: Any, field: str) -> list[Turn] | str:
    """Read a field that may hold a text, a turn or a list of turns."""
    decoded = from_json(value)
    listed = decoded if isinstance(decoded, list) else [decoded]
    if isinstance(decoded, str) and _PYTHON_TURNS.match(decoded):
        raise ValueError(f"{field} holds turns as Python prints them, and they cannot be read. Save them as JSON.")
    # An answer may well be JSON itself, even with a key `from`.
    is_text = isinstance(value, str) and not (
        listed and all(is_turn(turn) and _has_known_role(turn) for turn in listed)
    )
    if is_text or not (isinstance(decoded, list) or is_turn(decoded)):
        return text_of(value, field)
    return turns_of(listed, field)


def turns_of(value: Any, field: str) -> list[Turn]:
    value = from_json(value)
    if not isinstance(value, list) or not all(map(is_turn, value)):
        raise ValueError(f"{field} must be a list of objects with a role and a content; found {value!r:.60}.")
    return [_turn({key: inner for key, inner in turn.items() if not is_blank(inner)}, field) for turn in value]


def text_of(value: Any, field: str) -> str:
    if isinstance(value, dict | list):
        raise ValueError(f"{field} must hold text; found {value!r:.60}.")
    return "" if value is None else str(value).encode(errors="replace").decode()


def tools_of(value: Any, field: str) -> list[dict[str, Any]]:
    tools = from_json(value)
    tools = [from_json(tool) for tool in tools] if isinstance(tools, list) else [tools]
    if not all(isinstance(tool, dict) for tool in tools):
        raise ValueError(f"{field} must be a list of JSON schemas; found {value!r:.60}.")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def _role_name(turn: dict[str, Any]) -> str:
    return str(turn.get("role") or turn.get("from")).strip().lower()


def _has_known_role(turn: dict[str, Any]) -> bool:
    return _role_name(turn) in _ROLES


def _turn(fields: dict[str, Any], field: str) -> Turn:
    name = _role_name(fields)
    if name not in _ROLES:
        raise ValueError(f"the role {name!r} is not known. Use system, user, assistant or tool.")
    for key in _REFUSED.keys() & fields.keys():
        raise ValueError(f"{key} is not supported: {_REFUSED[key]}.")
    content = next((fields[key] for key in _CONTENT if key in fields), None)
    calls = fields.get("tool_calls") or fields.get("function_call")
    if name == "function_call":  # ShareGPT has the call in place of the content.
        content, calls = None, content
    elif _ROLES[name] == "tool" and (
        isinstance(content, dict) or (isinstance(content, list) and not _are_parts(content))
    ):
        content = json.dumps(content, ensure_ascii=False)

    parts = _parts(content, field)
    parts["tool_call"] += [] if calls is None else [calls]
    parts["reasoning"] += [fields[key] for key in _REASONING if key in fields][:1]

    message: Message = {"role": _ROLES[name], "content": "".join(text_of(text, field) for text in parts["text"])}
    if parts["tool_call"]:
        message["tool_calls"] = [call for value in parts["tool_call"] for call in _calls(value)]
    if reasoning := "".join(text_of(text, "reasoning") for text in parts["reasoning"]):
        message["reasoning_content"] = reasoning
    message.update({key: text_of(fields[key], key) for key in _PASSED_ON if key in fields})
    return Turn(message, _is_context(fields), tuple(key for key in fields if key not in _KNOWN))


def _is_context(fields: dict[str, Any]) -> bool:
    weights = {key: fields[key] for key in _WEIGHTS if key in fields}
    for key, weight in weights.items():
        if not is_false(weight) and not is_true(weight):
            raise ValueError(f"a turn's {key} must be 0 or 1, or true or false; found {weight!r:.60}.")
    return any(map(is_false, weights.values()))


def _are_parts(content: list[Any]) -> bool:
    return all(isinstance(part, dict) and "type" in part for part in content)


def _parts(content: Any, field: str) -> dict[str, list[Any]]:
    """Sort what a content holds into `text`, `reasoning` and `tool_call`."""
    parts: dict[str, list[Any]] = {"text": [], "reasoning": [], "tool_call": []}
    if not (isinstance(content, list) and _are_parts(content)):
        return {**parts, "text": [content]}
    for part in content:
        kind = str(part["type"])
        if kind not in _PART_TYPES:
            raise ValueError(f"{field} has a part of type {kind!r}, and only text can be trained on.")
        values = [part[key] for key in ("text", "value", "content", kind) if part.get(key) is not None]
        if not values:
            raise ValueError(f"{field} has a part with no text or value; found {part!r:.60}.")
        parts[_PART_TYPES[kind]].append(values[0])
    return parts


def _calls(value: Any) -> list[dict[str, Any]]:
    """Most templates take the arguments as an object, so OpenAI's, which are JSON text, are decoded."""
    decoded = from_json(value)
    calls = []
    for call in decoded if isinstance(decoded, list) else [decoded]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not function.get("name"):
            raise ValueError(f"a tool call must have a name and arguments; found {call!r:.60}.")
        arguments = from_json(function.get("arguments") or function.get("parameters") or {})
        identity = {"id": call["id"]} if call.get("id") else {}
        calls.append({**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return calls
