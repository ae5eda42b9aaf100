"""Find the token that closes an answer, at which generation is to stop."""

import functools
import os
import re

from composer_ext.data.reading.messages import Message
from composer_ext.data.tokenizing import templating
from composer_ext.data.tokenizing.templating import MARK, Template, say


class Closers:
    """It learns how a template ends a plain answer, both while that is the last turn and once another follows."""

    def __init__(self, template: Template) -> None:
        self.template, tokenizer = template, template.tokenizer
        added = {token.content: id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.ids: dict[str, int] = {**added, tokenizer.eos_token: tokenizer.eos_token_id}  # Of all special tokens.
        self._special = re.compile("|".join(map(re.escape, sorted(self.ids, key=len, reverse=True))))

        question, answer = say("user"), say("assistant", MARK)
        ending = template.whole([question, answer]).partition(MARK)[2]
        going_on = template.tried([question, answer, question]).partition(MARK)[2]
        found = list(self._special.finditer(ending))
        lasting = [match for match in found if going_on.startswith(ending[: match.end()])]
        always_ends_in_a_header = template.whole([question]) == template.prompt([question]) and (
            os.path.commonprefix([ending, going_on]) != ending  # noqa: RUF071  Of texts, not paths.
        )
        candidates = lasting or ([] if always_ends_in_a_header else found)
        preferred = [match for match in candidates if match[0] == tokenizer.eos_token]
        closer = next(iter(preferred or (candidates if always_ends_in_a_header else candidates[::-1])), None)
        self._closer: str | None = closer[0] if closer else None
        # What the template writes after the closer, such as a line end or the next header.
        self._tail = ending[closer.end() :] if closer else ending if always_ends_in_a_header else ""

    @property
    def of_plain_answer(self) -> int:
        return self.ids[self._closer or self._special.findall(self._next_header(is_call=False))[0]]

    def closed(self, answer: str, message: Message) -> tuple[str, int]:
        """Return the text of an answer up to and with the token that closes it, and that token."""
        answer = answer.removesuffix(self._tail)
        found = list(self._special.finditer(answer))
        if not (self._closer and found and not answer[found[-1].end() :].strip()):
            answer += self._next_header(is_call="tool_calls" in message)
            found = list(self._special.finditer(answer))
        stops = (found[-1][0], self._closer, self.template.tokenizer.eos_token)
        first = next(match for match in found if match[0] in stops)
        if self._special.sub("", answer[first.end() :]).strip():
            raise ValueError(f"an answer has the token {first[0]} inside it, where generation would stop. Remove it.")
        return answer[: first.end()], self.ids[first[0]]

    @functools.cache  # noqa: B019  There is one for each template.
    def _next_header(self, is_call: bool) -> str:
        """Where a turn has no closer, a special token that opens the next one serves, or else the end of text."""
        template, tools = self.template, templating.sample_tools() if is_call else None
        answer, following = say("assistant", MARK), say("user")
        if is_call:
            answer = say("assistant", "", tool_calls=[templating.sample_call(MARK, template.arguments == "text")])
            following = templating.sample_reply("a") if template.takes_replies else following
        ending = template.tried([say("user"), answer], tools).partition(MARK)[2].removesuffix(self._tail)
        going_on = template.tried([say("user"), answer, following], tools).partition(MARK)[2]
        header = re.match(rf"\s*({self._special.pattern})", going_on.removeprefix(ending))
        return header[0] if header else str(template.tokenizer.eos_token)
