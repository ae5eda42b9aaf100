"""Turn a conversation into tokens with the model's own chat template, and mark those of its answers."""

from __future__ import annotations

import datetime
import functools
import json
import logging
import os
import re
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from composer_ext.data.reading.chats import Chat
from composer_ext.data.reading.messages import Message, Turn
from composer_ext.data.tokenizing import encoding, long_text

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger(__name__)

ANSWER = 1 << 31  # Added to the id of each token that is trained on.
# For templates that write the date, so that a run that is resumed tomorrow gets the same tokens. Llama 3.1's default.
_DATE = datetime.date(2024, 7, 26)
TEMPLATE_DATE = _DATE.strftime("%d %b %Y")
_ASKING_THE_DATE = re.compile(r"""strftime_now\(\s*(['"])(?P<format>.*?)\1\s*\)""")
# For a tokenizer with no chat template. It is saved with the result, so generation formats prompts as training did.
PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '### ' + message['role'] | capitalize + ':\\n' + message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '' }}{{ '\\n\\n' }}"
    "{% endfor %}"
    "{{ '### Assistant:\\n' if add_generation_prompt else '' }}"
)
_CHARACTERS_PER_TOKEN = 32  # Far more than any text averages.
_REASONING_KEY = re.compile(r"""[.'"](reasoning_content|thinking|reasoning)\b['" ]""")
_THINK_TAGS = re.compile("</?think>")


def ensure_template(tokenizer: PreTrainedTokenizerBase) -> None:
    if not tokenizer.chat_template:
        log.info("The tokenizer has no chat template, so turns are headed '### User:' and '### Assistant:'.")
        prefix = "" if encoding.leading_bos(tokenizer) is None else "{{ bos_token }}"
        tokenizer.chat_template = prefix + PLAIN_TEMPLATE


def special_tokens(tokenizer: PreTrainedTokenizerBase) -> set[int]:
    return {tokenizer.eos_token_id, *(id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special)}


def closing_token(tokenizer: PreTrainedTokenizerBase) -> int:
    """Return the token with which an answer ends."""
    chat = Chat([Turn.of("user", "a", ""), Turn.of("assistant", "b", "")])
    [flagged] = Formatter(tokenizer, length=1 << 20).sequences(chat, Counter())
    return flagged[-1] - ANSWER


def as_prompt(text: str, tokenizer: PreTrainedTokenizerBase) -> str:
    return _rendered([{"role": "user", "content": text}], tokenizer, add_generation_prompt=True)


def _rendered(messages: list[Message], tokenizer: PreTrainedTokenizerBase, /, **options: Any) -> str:
    template = _with_fixed_date(tokenizer.get_chat_template(tools=options.get("tools")))
    options = {"chat_template": template, "date_string": TEMPLATE_DATE, **options}
    return str(tokenizer.apply_chat_template(messages, tokenize=False, **options))


@functools.cache
def _with_fixed_date(template: str) -> str:
    """The call is replaced in the text, since transformers 5 passes only plain data to a template."""
    return _ASKING_THE_DATE.sub(lambda call: _json(_DATE.strftime(call["format"])), template)


def flag_answer(answer: list[int], tokenizer: PreTrainedTokenizerBase, closers: set[int]) -> list[int]:
    """Mark an answer up to and with the token that closes it, one of `closers`, so that a model learns to stop."""
    end = max((position + 1 for position, id_ in enumerate(answer) if id_ in closers), default=0)
    if end == 0 or tokenizer.decode(answer[end:]).strip():  # The template closes no turn.
        answer = [*answer, tokenizer.eos_token_id]
        end = len(answer)
    return [id_ + ANSWER for id_ in answer[:end]] + answer[end:]


def up_to_last_answer(flagged: list[int]) -> list[int]:
    end = next((end for end in range(len(flagged), 0, -1) if flagged[end - 1] >= ANSWER), 0)
    return flagged[:end]


def shortened(messages: list[Message], length: int) -> list[Message]:
    """Cut away text that lies far beyond the first `length` tokens. Tokenizing takes 200 bytes a character."""
    left = max(long_text.WINDOW, _CHARACTERS_PER_TOKEN * length)
    result = []
    for message in messages:
        content = message["content"][: max(left, _CHARACTERS_PER_TOKEN)]
        result.append({**message, "content": content})
        left -= len(content)
    return result


class Formatter:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, length: int) -> None:
        self.tokenizer, self.length = tokenizer, length
        self.closers = special_tokens(tokenizer)

    def sequences(self, chat: Chat, counts: Counter[str]) -> Iterator[list[int]]:
        """Yield the flagged tokens, in which each answer is as the template writes it while it is the last.

        That is one sequence, unless the template rewrites an answer once another follows it, as Qwen3's does. Then a
        new sequence begins there, with the earlier answers as its prompt. It stops at the first that is over `length`.
        """
        if chat.segments:
            yield self._from_segments(chat.segments)
            return
        messages = shortened(self._fitted_to_template(chat, counts), self.length)
        first = len(messages) - len(chat.turns)  # 1 if the tools needed a system prompt.
        flagged: list[int] = []
        text = ""
        for position, turn in enumerate(chat.turns, first):
            if not turn.is_answer or turn.is_context:
                continue
            if turn.is_empty:
                counts["empty_answers"] += 1
                continue
            prompt, answer = self._prompt_and_answer(messages[: position + 1], chat)
            if not _is_whole_in(answer, messages[position]):
                counts["damaged_answers"] += 1
            if not prompt.startswith(text):
                yield up_to_last_answer(flagged)
                flagged, text = [], ""
            flagged += self._encode(prompt[len(text) :])
            is_out_of_reach = len(flagged) >= self.length
            flagged += flag_answer(self._encode(answer), self.tokenizer, self.closers)
            text = prompt + answer
            if is_out_of_reach:
                break
        if flagged:
            yield up_to_last_answer(flagged)

    def _encode(self, text: str) -> list[int]:
        return encoding.encode([text], self.tokenizer, add_special_tokens=False)[0]

    def _from_segments(self, segments: list[tuple[str, bool]]) -> list[int]:
        flagged = [id_ + ANSWER * is_trained for text, is_trained in segments for id_ in self._encode(text)]
        return up_to_last_answer([*(id_ % ANSWER for id_ in flagged[:1]), *flagged[1:]])  # Nothing predicts the first.

    def _render(self, messages: list[Message], chat: Chat, **options: Any) -> str:
        return _rendered(messages, self.tokenizer, tools=chat.tools, **{**chat.template_options, **options})

    def _prompt_and_answer(self, messages: list[Message], chat: Chat) -> tuple[str, str]:
        """Divide the text of a conversation where its last answer begins."""
        prompt, whole = self._render(messages[:-1], chat, add_generation_prompt=True), self._render(messages, chat)
        if not whole.startswith(prompt):
            # The prompt ends in something that this answer lacks, such as `<think>`. Another answer shows where.
            other = self._render([*messages[:-1], {"role": "assistant", "content": "\ue000"}], chat)
            prompt = os.path.commonprefix([prompt, whole, other])  # noqa: RUF071  Of texts, not paths.
            before = messages[-2]["content"].strip()
            if before in whole and before not in prompt:
                raise ValueError("its template writes a prompt in two ways. Set tokenizer.kwargs.chat_template.")
        return prompt, whole[len(prompt) :]

    def _fitted_to_template(self, chat: Chat, counts: Counter[str]) -> list[Message]:
        """Return the messages. What the template has no place for is written into their text, as Qwen writes it."""
        template = self.tokenizer.get_chat_template(tools=chat.tools)
        messages = [dict(turn.message) for turn in chat.turns]
        written_out = set()
        for message in messages:
            if "tool_calls" in message and "tool_calls" not in template:
                calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message.pop("tool_calls")]
                message["content"] = "\n".join(filter(None, [message["content"], *calls]))
                written_out.add("tool calls")
            if "reasoning_content" in message and (match := _REASONING_KEY.search(template)):
                message[match[1]] = message["reasoning_content"]
            elif "reasoning_content" in message:
                message["content"] = f"<think>\n{message.pop('reasoning_content')}\n</think>\n\n{message['content']}"
                written_out.add("reasoning")
        if chat.tools and not re.search(r"\btools\b", template):
            listing = "\n".join(["<tools>", *map(_json, chat.tools), "</tools>"])
            system = messages.pop(0)["content"] + "\n\n" if messages and messages[0]["role"] == "system" else ""
            messages.insert(0, {"role": "system", "content": system + listing})
            written_out.add("tools")
        counts.update(f"written_out/{what}" for what in written_out)
        return messages


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _is_whole_in(answer: str, message: Message) -> bool:
    texts = [*_THINK_TAGS.split(message["content"]), message.get("reasoning_content", "")]
    texts += [call["function"]["name"] for call in message.get("tool_calls", ())]
    return all(text.strip() in answer for text in texts)
