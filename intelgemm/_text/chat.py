"""From a chat to a prompt's tokens, in which no message can forge a turn.

A *marker* is a token with which a template frames a turn. A message that spells one gets other tokens for the
same letters. A frame that is no token is nothing but its letters, so a message that holds one is refused.
"""

import re
from typing import NamedTuple

from intelgemm._base.objects import once
from intelgemm._text.conversation import PROBE_WORD, Chat, Conversations, probe_round, probe_word
from intelgemm._text.formats import known
from intelgemm._text.hiding import Hiding
from intelgemm._text.messages import Message
from intelgemm._text.template import Template
from intelgemm._text.tokenizer import Tokenizer, require_text

_ROLE_TAG = re.compile(
    r"<[|\uff5c][^<>\s]+[|\uff5c]>|\[/?[A-Z_]{4,}\]|<</?SYS>>"
    r"|</?((start|end)_of_\w+|(tool|function)_(response|results?))>"
)
_SHORTEST_FRAME = 3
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
    starts_a_line = "\n" in frame[: len(frame) - len(frame.lstrip())] and frame.lstrip()[0] not in "<["
    return rf"(?<=\n){words}" if starts_a_line else words


class ChatEncoder:
    """For one template."""

    def __init__(self, source: str, tokenizer: Tokenizer, opening_tokens: list[int]) -> None:
        """`opening_tokens` go before a prompt that lacks them."""
        self.template = Template(source, tokenizer.by_role)
        self.calls = known.call_format(source, tokenizer.added_by_text)
        self.reasoning = known.reasoning_format(source)
        self._tokenizer = tokenizer
        self._opening_tokens = opening_tokens
        self._conversations = Conversations(self.template, self.calls, self.reasoning)
        self._reasoning_tags = [self.reasoning.opening, self.reasoning.closing] if self.reasoning else []
        self._named_markers = [marker for marker in tokenizer.markers.values() if marker in source]

    def _probe_texts(self) -> list[str]:
        chats = [[Message(role, probe_word(at)) for at, role in enumerate(roles)] for roles in _PROBED_ROLES]
        chats += [probe_round(0, 1)] if self.calls else []
        return [self._conversations.tried(Chat(messages)) for messages in chats]

    @once
    def _spelled_frames(self) -> list[str]:
        """What the template writes between turns, as far as no marker protects it."""
        markers = self._tokenizer.markers.values()
        of_formats = "".join([*self._reasoning_tags, *(self.calls.literals() if self.calls else ())])
        frames = [marker for marker in markers if not re.search(r"[^\w\s]", marker)]  # with no sign to hide
        for text in self._probe_texts():
            tags = (found[0] for found in _ROLE_TAG.finditer(text))
            frames += [tag for tag in tags if tag not in markers and tag not in of_formats]
            frames += self._unprotected_after(text, r"probe(\d+|user)word")
        return [frame for frame in dict.fromkeys(frames) if len(frame.strip()) >= _SHORTEST_FRAME]

    def _unprotected_after(self, text: str, word: str) -> list[str]:
        """The texts that follow such words of a probe, up to the next, if they have no marker."""
        pairs = zip(PROBE_WORD.findall(text), PROBE_WORD.split(text)[1:], strict=True)
        following = (after for each, after in pairs if re.fullmatch(word, each))
        return [
            after for after in following if not any(map(after.__contains__, self._tokenizer.markers.values()))
        ]

    @once
    def _end_of_a_result(self) -> re.Pattern[str]:
        """These tags are ordinary XML, and only a tool's result could forge anything with them."""
        frames = [
            each for text in self._probe_texts() for each in self._unprotected_after(text, r"proberesult\w+")
        ]
        patterns = [_frame_pattern(frame) for frame in frames if len(frame.strip()) >= _SHORTEST_FRAME]
        return re.compile("|".join(patterns) or "(?!)")

    @once
    def _spelled_frame(self) -> re.Pattern[str]:
        return re.compile("|".join(map(_frame_pattern, self._spelled_frames)) or "(?!)")

    @once
    def _hiding(self) -> Hiding:
        return Hiding([*self._reasoning_tags, *self._spelled_frames, *self._tokenizer.markers.values()])

    def _refusal(self, frame: str) -> ValueError:
        why = "which would pass for the end of a turn, since this model has no token of its own for that"
        return ValueError(f"a message or a tool holds {frame.strip()!r:.80}, {why}")

    def _hide_all(self, text: str) -> str:
        text = require_text("a message", text)
        if found := self._spelled_frame.search(text):
            raise self._refusal(found[0])
        return self._hiding.hide(text)

    def _hide_tags(self, text: str) -> str:
        """Templates cut a message at some. What looks like the escape of a hidden sign is hidden too."""
        text = require_text("a message", text)
        for tag in (*self._reasoning_tags, *self._named_markers, "\\udb"):
            text = text.replace(tag, self._hiding.hide(tag))
        return text

    def _own_markers(self, tokens: list[int]) -> list[int]:
        return [token for token in tokens if token in self._tokenizer.markers]

    def encode(self, chat: Chat, limit: int) -> Prompt:
        """Up to where the model's answer starts. Raises ContextError early if that is far past `limit`.

        A template may look for signs in a message, so its rendering without hiding is the right one. That is
        taken whenever it has no other frames than the rendering with hiding.
        """
        for message in chat.messages:
            if message.role == "tool" and (found := self._end_of_a_result.search(message.content)):
                raise self._refusal(found[0])
        chat, hiding = self._conversations.fitted(chat), self._hiding
        hidden = self._conversations.render(chat, self._hide_all, hiding)
        text = hiding.show(hidden)
        tokens = self._tokenizer.encode_rendered(text, hidden, limit)
        plain = self._conversations.render(chat, self._hide_tags, hiding)
        if hiding.show(plain) != text:
            others = self._tokenizer.encode_rendered(hiding.show(plain), plain, limit)
            if self._own_markers(others) == self._own_markers(tokens):
                tokens, text = others, hiding.show(plain)
        frames = self._spelled_frame.findall(text)
        if len(frames) > len(self._spelled_frame.findall(hidden)):  # the template has put one together
            raise self._refusal(frames[0])
        opening = [] if tokens[: len(self._opening_tokens)] == self._opening_tokens else self._opening_tokens
        return Prompt(opening + tokens, hidden[-256:].rstrip())
