"""Apply a model's chat template, and find out what it has a place for by giving it marked texts."""

from __future__ import annotations

import datetime
import functools
import json
import logging
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from composer_ext.data.reading.messages import Message
from composer_ext.data.tokenizing import encoding

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger(__name__)

MARK = "zqxjMarkjxqz"  # Letters alone, which no template escapes or trims.
OTHER_TEMPLATE = "tokenizer.kwargs.chat_template can name another template."
# For templates that write the date, so that a run that is resumed tomorrow gets the same tokens. Llama 3.1's default.
_DATE = datetime.date(2024, 7, 26)
_ASKING_THE_DATE = re.compile(r"""strftime_now\(\s*(['"])(?P<format>.*?)\1\s*\)""")
# For a tokenizer with no chat template. It is saved with the result, so generation formats prompts as training did.
PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '### ' + message['role'] | capitalize + ':\\n' + message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '' }}{{ '\\n\\n' }}"
    "{% endfor %}"
    "{{ '### Assistant:\\n' if add_generation_prompt else '' }}"
)


@functools.cache
def _announce_plain_template(tokenizer: str) -> None:
    log.info("The tokenizer has no chat template, so turns are headed '### User:' and '### Assistant:'.")


def ensure_template(tokenizer: PreTrainedTokenizerBase) -> None:
    if not tokenizer.chat_template:
        _announce_plain_template(tokenizer.name_or_path)
        prefix = "" if encoding.leading_bos(tokenizer) is None else "{{ bos_token }}"
        tokenizer.chat_template = prefix + PLAIN_TEMPLATE


def say(role: str, content: str = "a", **more: Any) -> Message:
    return {"role": role, "content": content, **more}


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def sample_tools(name: str = "f") -> list[dict[str, Any]]:
    parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "a"}}, "required": ["x"]}
    return [{"type": "function", "function": {"name": name, "description": "a", "parameters": parameters}}]


def sample_call(value: str, as_text: bool, number: int = 0) -> dict[str, Any]:
    arguments = as_json({"x": value}) if as_text else {"x": value}
    # Mistral takes only ids of nine characters.
    return {"id": f"call{number:05}", "type": "function", "function": {"name": "f", "arguments": arguments}}


def sample_reply(content: str, number: int = 0) -> Message:
    return say("tool", content, name="f", tool_call_id=f"call{number:05}")


class Template:
    """A tokenizer's chat template, with a record's `chat_template_kwargs`."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, options: Mapping[str, Any] | None = None) -> None:
        self.tokenizer, self.options = tokenizer, options or {}

    def whole(self, messages: Sequence[Message], tools: Any = None, /, **options: Any) -> str:
        template = _with_fixed_date(self.tokenizer.get_chat_template(tools=tools))
        options = {"chat_template": template, "date_string": _DATE.strftime("%d %b %Y"), **options, **self.options}
        return str(self.tokenizer.apply_chat_template(list(messages), tools=tools, tokenize=False, **options))

    def prompt(self, messages: Sequence[Message], tools: Any = None, /, **options: Any) -> str:
        """Return the text from which a server would generate the next answer."""
        return self.whole(messages, tools, add_generation_prompt=True, **options)

    def tried(self, messages: Sequence[Message], tools: Any = None) -> str:
        """Return a prompt or a whole conversation, by its last turn, or nothing if the template refuses it."""
        try:
            return (self.whole if messages[-1]["role"] == "assistant" else self.prompt)(messages, tools)
        except Exception:  # A template can raise anything.
            return ""

    @functools.cached_property
    def takes_system(self) -> bool:
        return MARK in self.tried([say("system", MARK), say("user")])

    @functools.cached_property
    def takes_tools(self) -> bool:
        return MARK in self.tried([say("user")], sample_tools(MARK))

    @functools.cached_property
    def takes_names(self) -> bool:
        return MARK in self.tried([say("user", name=MARK)])

    @functools.cached_property
    def takes_replies(self) -> bool:
        call = say("assistant", "", tool_calls=[sample_call("a", self.arguments == "text")])
        answer = call if self.arguments else say("assistant")
        return MARK in self.tried([say("user"), answer, sample_reply(MARK)], sample_tools())

    @functools.cached_property
    def arguments(self) -> str | None:
        """How it takes those of a tool call: as an `object`, as JSON `text`, or not at all."""
        for form in ("object", "text"):
            call = say("assistant", "", tool_calls=[sample_call(MARK, form == "text")])
            text = self.tried([say("user"), call], sample_tools())
            if MARK in text and repr({"x": MARK}) not in text:
                return form
        return None

    @functools.cached_property
    def reasoning_key(self) -> str | None:
        keys = ("reasoning_content", "thinking", "reasoning")
        return next((key for key in keys if MARK in self.tried([say("user"), say("assistant", **{key: MARK})])), None)


@functools.cache
def _with_fixed_date(template: str) -> str:
    """The call is replaced in the text, since transformers 5 passes only plain data to a template."""
    return _ASKING_THE_DATE.sub(lambda call: as_json(_DATE.strftime(call["format"])), template)
