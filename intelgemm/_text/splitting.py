"""Splits a model's text, as it comes, into its reasoning, its answer and its tool calls."""

from dataclasses import dataclass, field

from intelgemm._base.checks import Json
from intelgemm._text import formats


@dataclass(frozen=True)
class Framing:
    """What to look for. The default finds nothing."""

    reasoning: formats.Reasoning | None = None
    starts_reasoning: bool = False  # the prompt has opened it
    drops_a_space: bool = False  # which the tokenizer puts before a first word
    calls: formats.Calls | None = None
    tools: dict[str, Json] = field(default_factory=dict)
    most_calls: int | None = None
    stops: tuple[str, ...] = ()

    def frames(self) -> str:
        """A special token prints nothing, unless it is part of these."""
        own = (it.opening, it.closing, *it.noise) if (it := self.reasoning) else ()
        return "".join(own) + (formats.frames(self.calls) if self.calls else "")


class Splitter:
    """It is in one *part* at a time: reasoning, text, calls, or stopped."""

    def __init__(self, framing: Framing, is_constrained: bool) -> None:
        self.part = "reasoning" if framing.starts_reasoning else "text"
        self._framing, self._held = framing, ""
        self._has_text = False
        self._may_reason = not is_constrained
        self._strips = framing.starts_reasoning  # white space at the start of a part
        self._drops_a_space = framing.drops_a_space

    def _signs(self) -> dict[str, str]:
        """The strings that end the current part, each with the part that follows."""
        reasoning, calls = self._framing.reasoning, self._framing.calls
        if self.part == "reasoning" and reasoning:
            return {reasoning.closing: "text"}
        signs = dict.fromkeys(self._framing.stops, "stopped")
        signs |= dict.fromkeys(calls.starts if calls else (), "calls")
        if reasoning:
            signs |= dict.fromkeys(reasoning.noise, "text")
            is_first = reasoning.opening.startswith(self._held.lstrip()[: len(reasoning.opening)])
            if is_first and self._may_reason and not self._has_text:
                signs[reasoning.opening] = "reasoning"
        return signs

    def _release(self, count: int, out: dict[str, str]) -> None:
        text, self._held = self._held[:count], self._held[count:]
        if text := text.lstrip() if self._strips else text:
            out[self.part] += text
            self._strips = False
            self._has_text |= self.part == "text" and not text.isspace()

    def feed(self, text: str, is_last: bool) -> dict[str, str]:
        """Returns the new text and reasoning. What may be the start of a sign is held back."""
        out = {"text": "", "reasoning": ""}
        if self._drops_a_space and text:
            text, self._drops_a_space = text.removeprefix(" "), False
        self._held += text
        while self.part in out:
            signs, held = self._signs(), self._held
            found = [(held.find(sign), sign) for sign in signs if sign in held]
            if not found:
                starts = (at for at in range(len(held)) if any(sign.startswith(held[at:]) for sign in signs))
                self._release(len(held) if is_last else next(starts, len(held)), out)
                break
            at, sign = min(found)
            self._release(at, out)
            self._strips |= signs[sign] != self.part
            self.part = signs[sign]
            if self.part != "calls":
                self._held = self._held[len(sign) :]
        return out

    @property
    def calls_so_far(self) -> str:
        return self._held if self.part == "calls" else ""

    def end(self) -> tuple[list[tuple[str, Json]], str]:
        """The tool calls. If they cannot be read, their text."""
        framing = self._framing
        if self.part != "calls" or not framing.calls:
            return [], ""
        calls = formats.parse_calls(self._held, framing.calls, framing.tools)
        return calls[: framing.most_calls], "" if calls else self._held
