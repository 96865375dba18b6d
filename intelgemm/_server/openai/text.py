"""Text completions."""

import codecs
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import NamedTuple

import msgspec
from msgspec import Raw

from intelgemm._base.checks import Json
from intelgemm._server.bodies import parsed
from intelgemm._server.dialect import OBJECT_BYTES, Served
from intelgemm._server.openai.bodies import CompletionBody
from intelgemm._server.openai.exchange import Choice, Completion
from intelgemm._text.options import Options
from intelgemm._text.replies import Logprob, Piece
from intelgemm._text.tokenizer import Tokenizer

_USUAL_TOKENS = 16


def _is_a_prompt(given: object) -> bool:
    """Whether it is a text, or starts as a list of tokens. `Prompter` checks the other tokens."""
    if isinstance(given, list):
        return bool(given) and type(given[0]) is int
    return isinstance(given, str)


class _TextBody(CompletionBody, kw_only=True):
    prompt: object  # msgspec takes no union of several kinds of list
    echo: bool = False

    def options(self) -> Options:
        needs_scores = (self.logprobs, self.top_logprobs) != (None, None) or self.max_tokens == 0
        return replace(super().options(), echo=self.echo and needs_scores)

    def prompts(self) -> list[object]:
        """One text or list of tokens, or several."""
        if _is_a_prompt(self.prompt):
            return [self.prompt]
        if isinstance(self.prompt, list) and self.prompt and all(map(_is_a_prompt, self.prompt)):
            return self.prompt
        raise TypeError("prompt must be a string or a list of tokens, or a list of those")


class _Scored(NamedTuple):
    name: str
    logprob: float | None
    top: Raw | None
    offset: int  # in its answer's text


def _name_of(data: bytes) -> str:
    """As OpenAI names a token that is only part of a character, so that several of those stay apart."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _scored(logprob: Logprob, offset: int) -> tuple[_Scored, int]:
    """With the bytes that it takes. Of tokens with one name, the likeliest counts."""
    least_likely_first = (logprob, *reversed(logprob.top))
    by_name = {_name_of(each.bytes): each.logprob for each in least_likely_first}
    top = msgspec.json.encode(dict(sorted(by_name.items(), key=lambda pair: -pair[1])))
    scored = _Scored(_name_of(logprob.bytes), logprob.logprob, Raw(top), offset)
    return scored, len(top) + len(scored) * OBJECT_BYTES


class _Place:
    """Counts the characters of a text as its tokens come."""

    def __init__(self, offset: int = 0) -> None:
        self._offset = offset
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")

    def take(self, data: bytes) -> int:
        """Returns the character at which they start, or in which."""
        start = self._offset
        self._offset += len(self._characters.decode(data))
        return start


class _Echo:
    """A prompt that goes before its answer."""

    def __init__(self, given: object, tokens: list[int], tokenizer: Tokenizer) -> None:
        self.starts: Iterator[int]
        if isinstance(given, str):
            self.text = given
            self.starts = iter(tokenizer.starts_in(given))
        else:
            self.text = b"".join(map(tokenizer.bytes_of, tokens)).decode(errors="replace")
            self.starts = map(_Place().take, map(tokenizer.bytes_of, tokens))
        self.first = _Scored(_name_of(tokenizer.bytes_of(tokens[0])), None, None, next(self.starts))
        self.has_begun = False


class TextCompletion(Completion[_Scored]):
    _id_prefix = "cmpl"
    _whole_object = "text_completion"
    _chunk_object = "text_completion"

    def __init__(self, data: bytes, served: Served, identity: Hashable) -> None:
        body = parsed(data, _TextBody)
        prompts = body.prompts()
        options = body.options().over(served.prompter.defaults).over(Options(max_tokens=_USUAL_TOKENS))
        super().__init__(body, prompts, options, served, identity)
        tokenizer = served.prompter.tokenizer
        self._unprinted = {*tokenizer.silent, *served.prompter.rules.stops}
        self._echoes = [
            _Echo(prompts[index // body.n], answer.request.prompt, tokenizer) if body.echo else None
            for index, answer in enumerate(self.answers)
        ]
        self._places = [_Place(len(echo.text) if echo else 0) for echo in self._echoes]

    def _add(self, choice: Choice[_Scored], index: int, piece: Piece) -> int:
        echo = self._echoes[index]
        size = self._add_echo(choice, echo, piece) if echo else 0
        return size + super()._add(choice, index, piece)

    def _add_echo(self, choice: Choice[_Scored], echo: _Echo, piece: Piece) -> int:
        size = 0
        if not echo.has_begun:
            echo.has_begun = True
            size += len(echo.text)
            choice.texts.append(echo.text)
            choice.logprobs += [echo.first] if self._has_logprobs else []
        for logprob in piece.prompt_logprobs if self._has_logprobs else ():
            scored, scored_size = _scored(logprob, next(echo.starts))
            choice.logprobs.append(scored)
            size += scored_size
        return size

    def _encoded_logprob(self, index: int, logprob: Logprob) -> tuple[_Scored, int]:
        printed = b"" if logprob.token in self._unprinted else logprob.bytes
        return _scored(logprob, self._places[index].take(printed))

    def _logprobs(self, encoded: list[_Scored]) -> Json:
        return {
            "tokens": [each.name for each in encoded],
            "token_logprobs": [each.logprob for each in encoded],
            "top_logprobs": [each.top for each in encoded],
            "text_offset": [each.offset for each in encoded],
        }

    def _content(self, index: int, choice: Choice[_Scored]) -> Json:
        return {"text": "".join(choice.texts)}
