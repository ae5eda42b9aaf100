"""Put each part of a conversation where its chat template takes it, and refuse what the template still loses."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from composer_ext.data.reading.chats import Chat
from composer_ext.data.reading.messages import Message, Turn
from composer_ext.data.tokenizing import templating
from composer_ext.data.tokenizing.templating import MARK, OTHER_TEMPLATE, Template, as_json, say


def fitted(chat: Chat, template: Template, counts: Counter[str]) -> list[Turn]:
    """What the template has no place for is written into the turns' text, in the tags that Qwen uses."""
    turns: list[Turn] = []
    notes = set()
    for previous, turn in zip([None, *chat.turns], chat.turns, strict=False):
        message = dict(turn.message)
        if "tool_calls" in message and template.arguments == "text":
            message["tool_calls"] = list(map(_with_arguments_as_text, message["tool_calls"]))
        elif "tool_calls" in message and template.arguments is None:
            calls = [f"<tool_call>\n{as_json(call['function'])}\n</tool_call>" for call in message.pop("tool_calls")]
            message["content"] = "\n".join(filter(None, [message["content"], *calls]))
            notes.add("written_out/tool calls")
        if "reasoning_content" in message:
            message = with_reasoning(message, message.pop("reasoning_content"), template)
            notes.update([] if template.reasoning_key else ["written_out/reasoning"])
        if message["role"] == "tool" and not template.takes_replies:
            message = say("user", f"<tool_response>\n{message['content']}\n</tool_response>")
            if previous and previous.message["role"] == "tool":  # Many templates want the roles to alternate.
                message["content"] = f"{turns.pop().message['content']}\n{message['content']}"
            notes.add("written_out/tools' replies")
        if "name" in message and message["role"] != "tool" and not template.takes_names:
            notes.add("unused/name (of a turn)")
        turns.append(turn._replace(message=message))

    if chat.tools and turns and not template.takes_tools:
        listing = "\n".join(["<tools>", *map(as_json, chat.tools), "</tools>"])
        system = turns.pop(0).message["content"] + "\n\n" if turns[0].message["role"] == "system" else ""
        turns.insert(0, Turn(say("system", system + listing)))
        notes.add("written_out/tools")
    if [turn.message["role"] for turn in turns[:2]] == ["system", "user"] and not template.takes_system:
        system, question = (turn.message["content"] for turn in turns[:2])
        turns[:2] = [Turn({**turns[1].message, "content": f"{system}\n\n{question}".lstrip("\n")})]
        notes.add("written_out/system prompts")
    counts.update(notes)
    return turns


def with_reasoning(message: Message, reasoning: str, template: Template) -> Message:
    if template.reasoning_key:
        return {**message, template.reasoning_key: reasoning}
    return {**message, "content": f"<think>\n{reasoning}\n</think>\n\n{message['content']}"}


def reasoning_of(message: Message) -> str:
    return next((message[key] for key in ("reasoning_content", "thinking", "reasoning") if key in message), "")


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else as_json(arguments)
    return {**call, "function": {**call["function"], "arguments": text}}


class _Outline(NamedTuple):
    """A message without its words."""

    role: str
    has_text: bool
    calls: int
    has_reasoning: bool


def require_whole(messages: Sequence[Message], first: int, has_tools: bool, template: Template) -> None:
    """`messages` end in an answer. It must be written whole, and all from the `first` on must be in its prompt."""
    outlines = tuple(
        _Outline(each["role"], bool(each["content"].strip()), len(each.get("tool_calls", ())), bool(reasoning_of(each)))
        for each in messages
    )
    if lost := _lost_part(outlines, first, has_tools, template):
        raise ValueError(f"the chat template leaves out {lost}.\n{OTHER_TEMPLATE}")


@functools.lru_cache(4096)
def _lost_part(outlines: tuple[_Outline, ...], first: int, has_tools: bool, template: Template) -> str | None:
    """Each part becomes a mark of its own. Its real text might be found by chance, or be escaped."""
    in_prompt: dict[str, str] = {}
    in_answer: dict[str, str] = {}

    def mark(position: int, name: str) -> str:
        if position < first:
            return "a"
        text = f"{MARK}{len(in_prompt) + len(in_answer)}x"
        (in_answer if position == len(outlines) - 1 else in_prompt)[text] = name
        return text

    messages: list[Message] = []
    replies = 0
    for position, (role, has_text, calls, has_reasoning) in enumerate(outlines):
        name = "the text beside a tool call" if calls else f"the text of a turn of the role {role}"
        text = mark(position, name) if has_text else ""
        message = templating.sample_reply(text, replies) if role == "tool" else say(role, text)
        replies = replies + 1 if role == "tool" else 0
        for number in range(calls):
            value = mark(position, "a tool call" if calls == 1 else f"tool call {number + 1} of {calls} in one turn")
            call = templating.sample_call(value, template.arguments == "text", number)
            message.setdefault("tool_calls", []).append(call)
        if has_reasoning and position == len(outlines) - 1:  # Earlier reasoning is dropped by design.
            message = with_reasoning(message, mark(position, "an answer's reasoning"), template)
        messages.append(message)
    tool = mark(first, "the tools") if has_tools and first == 0 and template.takes_tools else "f"
    tools = templating.sample_tools(tool) if has_tools else None
    for text, parts in (
        (template.prompt(messages[:-1], tools), in_prompt),
        (template.whole(messages, tools), in_answer),
    ):
        if lost := [name for part, name in parts.items() if part not in text]:
            return lost[0]
    return None
