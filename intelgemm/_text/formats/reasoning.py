"""The description of a format of reasoning. Its writer, its reader and its grammar all follow from it."""

from dataclasses import dataclass

from intelgemm._text.formats import frames
from intelgemm._text.formats.frames import Frame
from intelgemm._text.grammar.lark import ANY_TEXT, Lark


@dataclass(frozen=True)
class ReasoningFormat:
    signs: tuple[str, ...]  # a chat template that holds any of them has this format
    opening: str
    closing: str
    padding: str = ""  # inside both
    # The rest is for a format in which an answer is several messages, each with a header.
    next_message: str = ""  # after a closing. Reasoning may then open again
    answer_header: Frame = ()  # what stands between its first part and its last says nothing
    remark_header: str = ""

    @property
    def silent_frames(self) -> list[str]:
        """They mean nothing within an answer."""
        return [self.closing, self.next_message, self.remark_header] if self.next_message else []

    def literals(self) -> list[str]:
        return [self.opening, self.closing, *self.silent_frames, *frames.literals(self.answer_header)]

    def write(self, reasoning: str) -> str:
        body = f"{self.padding}{reasoning.strip()}{self.padding}"
        return f"{self.opening}{body}{self.closing}{self.next_message}{self.padding}"

    def grammar(self, lark: Lark, is_open: bool) -> str:
        """All that may come before the answer. If it `is_open`, the prompt has opened it."""
        rest = f"{lark.closed(ANY_TEXT, self.closing)} {lark.literal(self.next_message)}"
        whole = lark.rule(f"{lark.gap} {lark.literal(self.opening)} {rest}")
        if self.next_message:
            return f"{rest if is_open else ''} {whole}*"
        return rest if is_open else f"{whole}?"
