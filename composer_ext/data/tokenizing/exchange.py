"""The texts of one exchange: the prompt that a server would make, and the answer that is to follow it."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from composer_ext.data.reading.messages import Message
from composer_ext.data.tokenizing.fitting import reasoning_of, with_reasoning
from composer_ext.data.tokenizing.templating import MARK, OTHER_TEMPLATE, Template, say

_OPEN, _CLOSE = "<think>", "</think>"
_THINKING_ON = {"enable_thinking": True, "thinking": True}  # Qwen's switch, and DeepSeek's and Granite's.
_BEFORE, _REASONING = f"before{MARK[::-1]}", f"reasoning{MARK[::-1]}"


def prompt_and_answer(messages: Sequence[Message], tools: Any, template: Template) -> tuple[str, str]:
    """`messages` end in the answer."""
    *history, message = messages
    prompt, whole = template.prompt(history, tools), template.whole(messages, tools)
    if whole.startswith(prompt) and _holds(whole[len(prompt) :], message):
        return prompt, whole[len(prompt) :]

    # The two texts may differ anywhere, as when a system prompt moves to the last question. Only their ends count.
    marked = [*history[:-1], {**history[-1], "content": _BEFORE}]

    def written(answer: Message, **options: Any) -> str:
        text = template.whole([*marked, answer], tools, **options).rpartition(_BEFORE)[2]
        if _holds(text, answer):
            return text
        # It takes the text apart, as those do that drop what is in <think>. So it does not get to see it.
        text = template.whole([*marked, {**answer, "content": MARK}], tools, **options).rpartition(_BEFORE)[2]
        return text.replace(MARK, answer["content"])

    reasons = bool(reasoning_of(message)) or _CLOSE in message["content"]
    for answer, options in _variants(message, reasons, template):
        header = template.prompt(marked, tools, **options).rpartition(_BEFORE)[2]
        text = written(answer, **options).replace(_REASONING, "")
        if text.startswith(header):
            return template.prompt(history, tools, **options), text[len(header) :]

    # The prompt ends in something that a finished turn lacks.
    header, text = template.prompt(marked, tools).rpartition(_BEFORE)[2], written(message)
    shared = written(say("assistant", MARK)).partition(MARK)[0]
    extra = header.removeprefix(shared.rstrip()).strip()
    if not (header.startswith(shared.rstrip()) and text.startswith(shared)) or (reasons and extra not in ("", _OPEN)):
        raise ValueError(
            f"the chat template begins an answer in two ways: {header!r} and {text[:60]!r}.\n{OTHER_TEMPLATE}"
        )
    answer_text = text.removeprefix(shared)
    return prompt, answer_text.lstrip().removeprefix(_OPEN) if reasons and extra else answer_text


def _variants(message: Message, reasons: bool, template: Template) -> Iterator[tuple[Message, dict[str, bool]]]:
    """A prompt may close the reasoning of an answer that has some, or open that of an answer that has none."""
    yield message, {}
    yield (message, _THINKING_ON) if reasons else (with_reasoning(message, _REASONING, template), {})


def _holds(text: str, message: Message) -> bool:
    """Templates may change white space, and lay out reasoning in their own way."""
    letters = "".join(text.split())
    return all("".join(part.split()) in letters for part in re.split(f"{_OPEN}|{_CLOSE}", message["content"]))
