"""Turn a conversation into tokens, and mark those of its answers.

An answer follows the very tokens that generation would give it, and ends in a token at which the result stops. No
part of a record is lost in silence.
"""

from __future__ import annotations

import functools
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from composer_ext.data.reading.chats import Chat
from composer_ext.data.reading.messages import Message, Turn
from composer_ext.data.tokenizing import encoding, exchange, fitting, long_text
from composer_ext.data.tokenizing.closers import Closers
from composer_ext.data.tokenizing.templating import Template
from composer_ext.data.tokenizing.token_file import ANSWER

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

CLOSERS = "closers/"  # In the counts, before the id of each token that closed an answer.
_CHARACTERS_PER_TOKEN = 32  # Far more than any text averages.
_ANSWERS_AT_ONCE = 16


class _Encoded(NamedTuple):
    text: str
    ids: list[int]


class _Conversation(NamedTuple):
    messages: list[Message]
    tools: Any
    closers: Closers  # With its template.


def up_to_last_answer(flagged: list[int]) -> list[int]:
    end = next((end for end in range(len(flagged), 0, -1) if flagged[end - 1] >= ANSWER), 0)
    return flagged[:end]


def start_of_last_answer(flagged: list[int]) -> int:
    return next(end for end in range(len(flagged), 0, -1) if flagged[end - 1] < ANSWER)


def unflagged(flagged: Sequence[int]) -> list[int]:
    return [id_ % ANSWER for id_ in flagged]


class Formatter:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, length: int) -> None:
        self.tokenizer, self.length = tokenizer, length
        self._special = {id_: token.content for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._closers = functools.lru_cache(64)(lambda options: Closers(Template(tokenizer, json.loads(options))))

    def sequences(self, chat: Chat, counts: Counter[str]) -> list[list[int]]:
        """Return the flagged tokens, up to the first answer that begins beyond `length`.

        They are one sequence if each prompt goes on from the answer before it. Where one does not, as when Qwen3's
        template drops earlier reasoning, a new sequence begins, in which the earlier answers are only the prompt.
        """
        if chat.segments:
            return [self._from_segments(chat.segments, counts)]
        closers = self._closers(json.dumps(chat.template_options))
        turns = fitting.fitted(chat, closers.template, counts)
        positions = list(_trained_positions(turns, counts))
        if turns and not turns[-1].is_answer:
            counts["unused/turns after the last answer"] += 1
        conversation = _Conversation(self._shortened([turn.message for turn in turns]), chat.tools, closers)
        if len(positions) > _ANSWERS_AT_ONCE and (joined := self._in_blocks(conversation, positions, counts)):
            return [joined]
        return self._answer_by_answer(conversation, positions, counts)

    def _answer_by_answer(
        self, conversation: _Conversation, positions: Sequence[int], counts: Counter[str], checked: int = 0
    ) -> list[list[int]]:
        """The first `checked` messages are known to have reached an earlier answer's prompt."""
        messages, tools, closers = conversation
        sequences: list[list[int]] = []
        known = _Encoded("", [])
        for position in positions:
            prompt, answer = exchange.prompt_and_answer(messages[: position + 1], tools, closers.template)
            fitting.require_whole(messages[: position + 1], checked, bool(tools), closers.template)
            answer, closer = closers.closed(answer, messages[position])
            counts[f"{CLOSERS}{closer}"] += 1

            before = self._encoded(prompt, known)
            if not sequences or before.ids[: len(sequences[-1])] != unflagged(sequences[-1]):
                sequences.append([])
            known = self._encoded(prompt + answer, before)
            ids = self._ids_after(before, known)
            if ids[-1] != closer or not before.ids:
                raise ValueError("the tokenizer gives its prompt no token, or splits the token that closes its answer.")
            sequences[-1] += [*before.ids[len(sequences[-1]) :], *(id_ + ANSWER for id_ in ids)]
            checked = position + 1
            if len(before.ids) >= self.length:
                break
        return sequences

    def _in_blocks(self, conversation: _Conversation, positions: list[int], counts: Counter[str]) -> list[int] | None:
        """Format a few answers at a time, without the turns long before them, which takes linear time.

        Return None unless they join up to the tokens that the last of them has in the whole conversation.
        """
        messages, joined, last = conversation.messages, [], 0
        system = messages[:1] if messages[0]["role"] == "system" else []
        for first in range(0, len(positions) - 1, _ANSWERS_AT_ONCE):
            block = positions[first : first + _ANSWERS_AT_ONCE + 1]  # It begins with the last one's last answer.
            questions = (number for number in range(block[0], 0, -1) if messages[number]["role"] == "user")
            start = next(questions, len(system)) if first else len(system)
            window = conversation._replace(messages=[*system, *messages[start : block[-1] + 1]])
            sequences = self._answer_by_answer(window, [each - start + len(system) for each in block], counts)
            if len(sequences) > 1:
                return None
            [tokens] = sequences
            ends = [end for end in range(1, len(tokens)) if tokens[end - 1] >= ANSWER > tokens[end]]
            joined += tokens[ends[0] :] if first and ends else tokens
            last = block[min(len(ends), len(block) - 1)]
            if start_of_last_answer(joined) >= self.length:
                break
        [exact] = self._answer_by_answer(conversation, [last], counts, checked=last)
        return joined if unflagged(joined) == unflagged(exact) else None

    def _encode(self, text: str) -> list[int]:
        return encoding.encode([text], self.tokenizer, add_special_tokens=False)[0]

    def _encoded(self, text: str, known: _Encoded) -> _Encoded:
        """Where it begins with a `known` text, the tokens before that one's last special token are taken over."""
        last = next((end for end in reversed(range(len(known.ids))) if known.ids[end] in self._special), None)
        if last is not None and text.startswith(known.text):
            start = known.text.rfind(self._special[known.ids[last]])
            if self._encode(known.text[start:]) == known.ids[last:]:
                return _Encoded(text, known.ids[:last] + self._encode(text[start:]))
        return _Encoded(text, self._encode(text))

    def _ids_after(self, start: _Encoded, whole: _Encoded) -> list[int]:
        if whole.ids[: len(start.ids)] == start.ids:
            return whole.ids[len(start.ids) :]
        # A token would span the two, which generation cannot make. Alone, the rest might gain a leading space.
        rest, adds_space = whole.text[len(start.text) :], self.tokenizer.decode(self._encode("a") * 2) != "aa"
        for lead in "\n0~" if adds_space else ():
            alone, together = self._encode(lead), self._encode(lead + rest)
            if together[: len(alone)] == alone:
                return together[len(alone) :]
        return self._encode(rest)

    def _from_segments(self, segments: list[tuple[str, bool]], counts: Counter[str]) -> list[int]:
        flagged: list[int] = []
        known = _Encoded("", [])
        for text, is_trained in segments:
            before, known = known, self._encoded(known.text + text, known)
            flagged += [id_ + ANSWER * is_trained for id_ in self._ids_after(before, known)]
        flagged = up_to_last_answer([*unflagged(flagged[:1]), *flagged[1:]])  # Nothing predicts the first.
        counts.update(f"{CLOSERS}{id_}" for id_ in unflagged(flagged[-1:]) if id_ in self._special)
        return flagged

    def _shortened(self, messages: list[Message]) -> list[Message]:
        """Cut away text that lies far beyond the first `length` tokens. Tokenizing takes 200 bytes a character."""
        left = max(long_text.WINDOW, _CHARACTERS_PER_TOKEN * self.length)
        result = []
        for message in messages:
            content = message["content"][: max(left, _CHARACTERS_PER_TOKEN)]
            result.append({**message, "content": content})
            left -= len(content)
        return result


def _trained_positions(turns: Sequence[Turn], counts: Counter[str]) -> Iterator[int]:
    for position, turn in enumerate(turns):
        if not turn.is_answer or turn.is_context:
            continue
        if turn.is_empty:
            counts["empty_answers"] += 1
        elif position == 0 or turns[position - 1].is_empty_question:
            counts["empty_prompts"] += 1
        else:
            yield position
