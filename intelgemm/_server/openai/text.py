"""Text completions."""

from collections.abc import Hashable
from typing import NamedTuple

import msgspec
from msgspec import Raw

from intelgemm._base.checks import Json
from intelgemm._server.dialect import Served
from intelgemm._server.openai.bodies import Body, parsed
from intelgemm._server.openai.exchange import OBJECT_BYTES, Choice, Completion
from intelgemm._text.replies import Logprob


def _is_a_prompt(given: object) -> bool:
    """Whether it is a text, or starts as a list of tokens. `Prompter` checks the other tokens."""
    if isinstance(given, list):
        return bool(given) and type(given[0]) is int
    return isinstance(given, str)


class _TextBody(Body, kw_only=True):
    prompt: object  # msgspec takes no union of several kinds of list
    max_tokens: int | None = 16

    def prompts(self) -> list[object]:
        """One text or list of tokens, or several."""
        if _is_a_prompt(self.prompt):
            return [self.prompt]
        if isinstance(self.prompt, list) and self.prompt and all(map(_is_a_prompt, self.prompt)):
            return self.prompt
        raise TypeError("prompt must be a string or a list of tokens, or a list of those")


class _Scored(NamedTuple):
    text: str
    logprob: float
    top: Raw
    offset: int  # in its answer's text


class TextCompletion(Completion[_Scored]):
    _id_prefix = "cmpl"
    _whole_object = "text_completion"
    _chunk_object = "text_completion"

    def __init__(self, data: bytes, served: Served, identity: Hashable) -> None:
        body = parsed(data, _TextBody)
        options = body.options()
        super().__init__(body, body.prompts(), options, served, identity)
        self._offsets = [0] * len(self.answers)

    def _encoded_logprob(self, index: int, logprob: Logprob) -> tuple[_Scored, int]:
        top = msgspec.json.encode({each.text: each.logprob for each in (*logprob.top, logprob)})
        scored = _Scored(logprob.text, logprob.logprob, Raw(top), self._offsets[index])
        self._offsets[index] += len(logprob.text)
        return scored, len(top) + len(scored) * OBJECT_BYTES

    def _logprobs(self, encoded: list[_Scored]) -> Json:
        return {
            "tokens": [each.text for each in encoded],
            "token_logprobs": [each.logprob for each in encoded],
            "top_logprobs": [each.top for each in encoded],
            "text_offset": [each.offset for each in encoded],
        }

    def _content(self, index: int, choice: Choice[_Scored]) -> Json:
        return {"text": "".join(choice.texts)}
