"""From a chat to a prompt's tokens, in which no message can forge a turn.

A *marker* is a token with which a template frames a turn. A message that spells one gets other tokens for the
same letters. A frame that is no token is nothing but its letters, so a message that holds one is refused.
"""

import re
from typing import NamedTuple

from intelgemm._base.objects import once
from intelgemm._text.conversation import Conversations
from intelgemm._text.formats import known
from intelgemm._text.hiding import Hiding
from intelgemm._text.messages import Message
from intelgemm._text.probes import PROBE_WORD, probe_round, probe_word
from intelgemm._text.rendering import Chat, Renderer
from intelgemm._text.template import Template
from intelgemm._text.tokenizer import Tokenizer, require_text

_ROLE_TAG = re.compile(
    r"<[|\uff5c][^<>\s]+[|\uff5c]>|\[/?[A-Z_]{4,}\]|<</?SYS>>"
    r"|</?((start|end)_of_\w+|(tool|function)_(response|results?))>"
)
_SHORTEST_FRAME = 3
_ENDING_LENGTH = 256
_ESCAPED_STAND_IN = "\\udb"  # how repr begins a hidden sign
_PROBED_ROLES = [
    ("system", "user", "assistant", "user"),
    ("user", "assistant", "user"),
    ("user", "user"),
    ("user", "system", "user"),
]


class Prompt(NamedTuple):
    tokens: list[int]
    ending: str  # its last text, which may open or close the reasoning. A user's signs are hidden in it


def _frame_pattern(frame: str) -> str:
    """Words such as `User:` are a frame only at the start of a line."""
    words = r"\s*".join(map(re.escape, frame.split()))
    text = frame.lstrip()
    starts_a_line = "\n" in frame.removesuffix(text)
    is_a_tag = text.startswith(("<", "["))
    return rf"(?<=\n){words}" if starts_a_line and not is_a_tag else words


def _long_enough(frames: list[str]) -> list[str]:
    return [frame for frame in dict.fromkeys(frames) if len(frame.strip()) >= _SHORTEST_FRAME]


def _any_of(frames: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(_frame_pattern, frames)) or "(?!)")


def _refusal(frame: str) -> ValueError:
    why = "which would pass for the end of a turn, since this model has no token of its own for that"
    return ValueError(f"a message or a tool holds {frame.strip()!r:.80}, {why}")


def _refuse_any(frames: re.Pattern[str], text: str) -> None:
    found = frames.search(text)
    if found:
        raise _refusal(found[0])


class ChatEncoder:
    """Encodes chats with one template."""

    def __init__(self, source: str, tokenizer: Tokenizer, opening_tokens: list[int]) -> None:
        """`opening_tokens` go before a prompt that lacks them."""
        self.template = Template(source, tokenizer.by_role)
        self.calls = known.call_format(source, tokenizer.added_by_text)
        self.reasoning = known.reasoning_format(source)
        self._tokenizer = tokenizer
        self._opening_tokens = opening_tokens
        self._conversations = Conversations(Renderer(self.template, self.calls, self.reasoning))
        self._reasoning_tags = [self.reasoning.opening, self.reasoning.closing] if self.reasoning else []
        self._named_markers = [marker for marker in tokenizer.markers.values() if marker in source]

    @once
    def _probe_texts(self) -> list[str]:
        """What the template makes of the usual orders of roles."""
        chats = [[Message(role, probe_word(at)) for at, role in enumerate(roles)] for roles in _PROBED_ROLES]
        if self.calls:
            chats.append(probe_round(0, 1))
        return [self._conversations.tried(Chat(messages)) for messages in chats]

    @once
    def _spelled_frames(self) -> list[str]:
        """What the template writes between turns, as far as no marker protects it."""
        markers = self._tokenizer.markers.values()
        of_formats = "".join([*self._reasoning_tags, *(self.calls.literals() if self.calls else ())])
        frames = [marker for marker in markers if not re.search(r"[^\w\s]", marker)]  # with no sign to hide
        for text in self._probe_texts:
            tags = (found[0] for found in _ROLE_TAG.finditer(text))
            frames += [tag for tag in tags if tag not in markers and tag not in of_formats]
            frames += self._unprotected_after(text, r"probe(\d+|user)word")
        return _long_enough(frames)

    def _unprotected_after(self, text: str, word: str) -> list[str]:
        """The texts that follow such words of a probe, up to the next, if they have no marker."""
        pairs = zip(PROBE_WORD.findall(text), PROBE_WORD.split(text)[1:], strict=True)
        following = (after for each, after in pairs if re.fullmatch(word, each))
        markers = self._tokenizer.markers.values()
        return [after for after in following if not any(marker in after for marker in markers)]

    @once
    def _end_of_a_result(self) -> re.Pattern[str]:
        """Matches what follows a tool's result. It is ordinary XML, so only a result is refused for it."""
        frames = []
        for text in self._probe_texts:
            frames += self._unprotected_after(text, r"proberesult\w+")
        return _any_of(_long_enough(frames))

    @once
    def _spelled_frame(self) -> re.Pattern[str]:
        return _any_of(self._spelled_frames)

    @once
    def _hiding(self) -> Hiding:
        return Hiding([*self._reasoning_tags, *self._spelled_frames, *self._tokenizer.markers.values()])

    def _hide_all(self, text: str) -> str:
        text = require_text("a message", text)
        _refuse_any(self._spelled_frame, text)
        return self._hiding.hide(text)

    def _hide_tags(self, text: str) -> str:
        """Hides only the tags at which a template may cut a message, and what looks like a hidden sign."""
        text = require_text("a message", text)
        for tag in (*self._reasoning_tags, *self._named_markers, _ESCAPED_STAND_IN):
            text = text.replace(tag, self._hiding.hide(tag))
        return text

    def _markers_in(self, tokens: list[int]) -> list[int]:
        return [token for token in tokens if token in self._tokenizer.markers]

    def encode(self, chat: Chat, limit: int) -> Prompt:
        """The prompt, up to where the answer starts. Raises ContextError early if that is far past `limit`.

        A template may look for signs in a message, so its rendering without hiding is the right one. That is
        taken whenever it has no other frames than the rendering with hiding.
        """
        for message in chat.messages:
            if message.role == "tool":
                _refuse_any(self._end_of_a_result, message.content)
        chat = self._conversations.fitted(chat)

        all_hidden = self._conversations.render(chat, self._hide_all, self._hiding)
        text = self._hiding.show(all_hidden)
        tokens = self._tokenizer.encode_rendered(text, all_hidden, limit)

        tags_hidden = self._conversations.render(chat, self._hide_tags, self._hiding)
        plain_text = self._hiding.show(tags_hidden)
        if plain_text != text:
            plain_tokens = self._tokenizer.encode_rendered(plain_text, tags_hidden, limit)
            if self._markers_in(plain_tokens) == self._markers_in(tokens):
                tokens = plain_tokens
                text = plain_text

        frames = self._spelled_frame.findall(text)
        if len(frames) > len(self._spelled_frame.findall(all_hidden)):  # the template has put one together
            raise _refusal(frames[0])
        if tokens[: len(self._opening_tokens)] != self._opening_tokens:
            tokens = self._opening_tokens + tokens
        return Prompt(tokens, all_hidden[-_ENDING_LENGTH:].rstrip())
