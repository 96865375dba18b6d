"""Tells a user's text from a template's own, after the template has mixed them.

Before rendering, one sign of each frame is *hidden* in the user's text: it becomes a lone surrogate, which no
valid text has. A frame that is whole in the result is then the template's own.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any

_FIRST_STAND_IN = 0xDBC0
_MAX_SIGNS = 64
# Bars, since a template may put < and > around a name, and what could pass for repr's escapes.
_ALWAYS = "|\uff5c\\"
_SIGN = re.compile(r"[^\w\s]")


def translated(value: Any, translate: Callable[[str], str]) -> Any:
    """A copy of JSON, with all its strings and keys changed."""
    if isinstance(value, dict):
        return {translated(key, translate): translated(each, translate) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [translated(each, translate) for each in value]
    return translate(value) if isinstance(value, str) else value


class Hiding:
    def __init__(self, frames: Iterable[str]) -> None:
        firsts = (found[0] for found in map(_SIGN.search, frames) if found)
        signs = list(dict.fromkeys([*_ALWAYS, *firsts]))[:_MAX_SIGNS]
        self._hiding = {ord(sign): _FIRST_STAND_IN + index for index, sign in enumerate(signs)}
        self._showing = {hidden: sign for sign, hidden in self._hiding.items()}

    def hide(self, text: str) -> str:
        return text.translate(self._hiding)

    def show(self, text: str) -> str:
        return text.translate(self._showing)

    def unescaped(self, text: str) -> str:
        """Restores the stand-ins that a template has turned into escapes, by printing a list or a dict."""

        def stand_in(escape: re.Match[str]) -> str:
            code = int(escape[1], 16)
            return chr(code) if code in self._showing else escape[0]

        return re.sub(r"\\u(db[c-f][0-9a-f])", stand_in, text)


NOTHING_HIDDEN = Hiding([])
