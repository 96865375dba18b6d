"""Writes a grammar in llguidance's dialect of Lark.

Its lexer takes the longest match and never goes back. So a text and its closing tag are one terminal.
"""

import json
import re
from collections.abc import Sequence

from intelgemm._text.marks import Marks

ANY_TEXT = "/(?s:.*)/"
# With no limit on white space, a model that is unsure may write nothing else.
WHITE_SPACE = r"[ \t]{1,4}| {0,2}(\r?\n){1,3}[ \t]{0,40}"
_MAX_TRACKED = 64  # llguidance's bits for a rule's parameter


def escaped(text: str) -> str:
    """For a regular expression."""
    return re.sub(r"[^A-Za-z0-9]", lambda found: f"\\x{{{ord(found[0]):x}}}", text)


class Lark:
    """Each method returns an expression, which stands for what it has added."""

    def __init__(self, marks: Marks) -> None:
        self.marks = marks
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0
        self.gap = f"{self.terminal(f'/{WHITE_SPACE}/')}?"

    def new_name(self, prefix: str = "rule") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body or json.dumps('')}")

    def _named(self, prefix: str, body: str) -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = self.new_name(prefix)
            self.define(self._names[prefix, body], body)
        return self._names[prefix, body]

    def rule(self, *alternatives: str) -> str:
        return self._named("rule", " | ".join(each.strip() or '""' for each in alternatives))

    def terminal(self, *alternatives: str) -> str:
        return self._named("TERMINAL", " | ".join(alternatives))

    def _pieces(self, pieces: Sequence[str | int]) -> str:
        return " ".join(f"<[{piece}]>" if isinstance(piece, int) else json.dumps(piece) for piece in pieces)

    def literal(self, frame: str) -> str:
        """A format's fixed text. Its tags must be their own tokens, where the vocabulary has those."""
        return self._pieces(self.marks.split(self.marks.mark(frame)))

    def closed(self, text: str, closing: str, *, padding: str = "", next_opening: str = "") -> str:
        """The terminal `text`, and then its closing.

        A closing that is no token may not stand in the text. If a `next_opening` may follow it, then it may,
        except before a line break or a tag, and that opening may not.
        """
        marked = self.marks.mark(closing)
        excluded = []
        if self.marks.split(marked) == [closing]:
            excluded.append(escaped(closing) + (r"[\r\n<]" if next_opening else ""))
        if next_opening and self.marks.mark(next_opening) == next_opening:
            excluded.append(escaped(next_opening))
        if excluded:
            text = f"({text}) & ~/(?s:.*)({'|'.join(excluded)})(?s:.*)/"
        first, *rest = self.marks.split(padding + marked)
        if isinstance(first, int):
            return f"{self.terminal(text)} {self._pieces([first, *rest])}"
        return f"{self.terminal(f'({text}) {json.dumps(first)}')} {self._pieces(rest)}"

    def any_order(
        self,
        required: list[str],
        optional: list[str],
        repeated: list[str],
        separator: str,
        counts: tuple[int, int | None],
    ) -> str:
        """Members with separators between them. Only those of `repeated` may come twice."""
        # A bit tracks whether each has come. Past the bits, required ones go in order and others may repeat.
        in_order = required[:-_MAX_TRACKED]
        required = required[-_MAX_TRACKED:]
        once = (required + optional)[:_MAX_TRACKED]
        repeated = repeated + (required + optional)[_MAX_TRACKED:]
        if not once:
            return self._repeated(repeated, separator, *counts)
        member = self.new_name()
        rest = self.new_name()
        choices = [
            f"{self.rule(each)} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, each in enumerate(once)
        ]
        choices += [f"{self.rule(each)} {rest}::_" for each in repeated]
        self.define(f"{member}::_", "\n    | ".join(choices))
        may_end = f" %if is_ones([0:{len(required)}])" if required else ""
        may_go_on = "" if repeated else f" %if not(is_ones([0:{len(once)}]))"
        self.define(f"{rest}::_", f'{self.rule(separator)} {member}::_{may_go_on}\n    | ""{may_end}')
        members = " ".join([*(f"{each} {separator}" for each in in_order), f"{member}::0"])
        return self.rule(members) if required or counts[0] else self.rule(members, "")

    def _repeated(self, members: list[str], separator: str, least: int, most: int | None) -> str:
        if not members or most == 0:
            return ""
        member = self.rule(*members)
        more = f"({separator} {member}){{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        some = member if most == 1 else f"{member} {more}"
        return self.rule(some) if least else self.rule(some, "")

    def text(self, start: str) -> str:
        """Without forcing, the model chooses how fixed text is cut into tokens."""
        return "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *self._lines])
