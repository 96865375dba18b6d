"""A schema's `pattern` as a regular expression for a whole string, bare or with JSON's escapes.

llguidance's own allows no \\u00fc, and a model that begins one is then forced into a control character.
"""

import json
import re
import unicodedata
from functools import cache, lru_cache

from intelgemm._text.schemas import UnenforceableError

Ranges = list[tuple[int, int]]  # of code points, with both ends
_PLANE = 0x10000  # the code points in one plane of Unicode
_LAST = 0x10FFFF
_SURROGATES = 0xD800, 0xDFFF
_EVERYTHING = [(0, _SURROGATES[0] - 1), (_SURROGATES[1] + 1, _LAST)]
_UNESCAPED = [(0x20, 0x21), (0x23, 0x5B), (0x5D, _LAST)]
_SHORT_ESCAPES = dict(zip('"\\/\b\f\n\r\t', '"\\/bfnrt', strict=True))
_ESCAPE = r"\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|p\{[LMNPSZ][a-z]?\}|[dDwWsSnrtfv]|[^A-Za-z0-9])"
_PROPERTY = re.compile(r"\\p\{(\w+)\}")
_PIECE = re.compile(
    r"(?P<structure>\((?:\?:|\?P?<\w+>|(?!\?))|[)|^$]|(?:[*+?]|\{\d+(?:,\d*)?\})\??)"
    rf"|(?P<atom>\[\^?(?:{_ESCAPE}|[^\\\]])+\]|{_ESCAPE}|[^\\(\[])"
)


@cache
def _first_plane() -> str:
    return "".join(map(chr, range(_PLANE)))


@cache
def _category(name: str) -> str:
    """The letters of a Unicode category, for a class of Python's."""
    return re.escape("".join(each for each in _first_plane() if unicodedata.category(each).startswith(name)))


def _common(one: Ranges, other: Ranges) -> Ranges:
    both = ((max(a, c), min(b, d)) for a, b in one for c, d in other)
    return [(low, high) for low, high in both if low <= high]


def _ranges_of(atom: str) -> Ranges:
    if len(atom) == 1 and atom != ".":
        return _common([(ord(atom), ord(atom))], _EVERYTHING)
    if max(map(ord, atom)) >= _PLANE:
        raise re.error(f"{atom} has a character past U+FFFF")
    if _PROPERTY.fullmatch(atom):
        atom = f"[{atom}]"
    # In a schema, \d and \w are ASCII, and \s is not.
    flags = re.ASCII if re.search(r"\\[dDwW]", atom) else re.UNICODE
    repeated = f"{atom}+".replace("[[", r"[\[")
    runs = re.compile(_PROPERTY.sub(lambda found: _category(found[1]), repeated), flags)
    ranges = [(found.start(), found.end() - 1) for found in runs.finditer(_first_plane())]
    if runs.match(chr(_PLANE)):
        ranges.append((_PLANE, _LAST))
    return _common(ranges, _EVERYTHING)


def _class_of(ranges: Ranges) -> str:
    return "[" + "".join(f"\\x{{{low:x}}}-\\x{{{high:x}}}" for low, high in ranges) + "]"


def _hex_digits(low: int, high: int, count: int = 4) -> str:
    """The numbers from low to high, in so many digits."""
    unit = 16 ** (count - 1)
    if not count or (low, high) == (0, 16 * unit - 1):
        return "[0-9a-fA-F]" * count
    firsts: dict[str, str] = {}  # by what may follow them
    for digit in range(low // unit, high // unit + 1):
        rest = _hex_digits(max(low - digit * unit, 0), min(high - digit * unit, unit - 1), count - 1)
        firsts[rest] = firsts.get(rest, "") + f"{digit:x}{digit:X}"
    return "(" + "|".join(f"[{digits}]{rest}" for rest, digits in firsts.items()) + ")"


def _in_json(ranges: Ranges) -> str:
    unescaped = _common(ranges, _UNESCAPED)
    choices = [_class_of(unescaped)] if unescaped else []
    short = [ord(letter) for meant, letter in _SHORT_ESCAPES.items() if _common(ranges, [(ord(meant),) * 2])]
    if short:
        choices.append(r"\\" + _class_of([(code, code) for code in short]))
    # No model escapes plain ASCII, except for the signs of HTML.
    worth_escaping = [(0, 0x1F), (0x22, 0x22), (0x26, 0x27), (0x3C, 0x3E), (0x7F, _PLANE - 1)]
    choices += [r"\\u" + _hex_digits(low, high) for low, high in _common(ranges, worth_escaping)]
    for low, high in _common(ranges, [(_PLANE, _LAST)]):
        pair = rf"\\u{_hex_digits(0xD800, 0xDBFF)}\\u{_hex_digits(0xDC00, 0xDFFF)}"
        choices.append(json.dumps(chr(low))[1:-1].replace("\\", "\\\\") if low == high else pair)
    return "(" + "|".join(choices) + ")"


def any_character(in_json: bool) -> str:
    return _atom(r"[\s\S]", in_json)


@lru_cache(maxsize=1024)
def _atom(atom: str, in_json: bool) -> str:
    ranges = _ranges_of(atom)
    if not ranges:
        raise re.error(f"{atom} matches nothing")
    return _in_json(ranges) if in_json else _class_of(ranges)


def _branches(pattern: str, in_json: bool) -> list[list[str]]:
    """The pieces of each of its outermost alternatives."""
    branches: list[list[str]] = [[]]
    depth = position = 0
    while position < len(pattern):
        found = _PIECE.match(pattern, position)
        if not found:
            raise re.error(f"{pattern[position : position + 4]} is not supported")
        position = found.end()
        piece = found[0]
        if found["atom"]:
            branches[-1].append(_atom(piece, in_json))
        elif piece == "|" and not depth:
            branches.append([])
        elif piece.startswith("("):
            depth += 1
            branches[-1].append("(")  # a group's name changes no match
        elif piece == ")":
            depth -= 1
            branches[-1].append(")")
        else:
            branches[-1].append(piece[0] + piece[1:].removesuffix("?"))  # nor does a quantifier's laziness
    return branches


def whole_string(pattern: str, in_json: bool) -> str:
    """A pattern may match anywhere in a string, unless it has anchors."""
    anything = f"{any_character(in_json)}*"
    whole = []
    try:
        for pieces in _branches(pattern, in_json):
            pieces = pieces[1:] if pieces[:1] == ["^"] else [anything, *pieces]
            pieces = pieces[:-1] if pieces[-1:] == ["$"] else [*pieces, anything]
            if "^" in pieces or "$" in pieces:
                raise re.error("it has an anchor inside")
            whole.append("".join(pieces))
    except re.error as error:
        raise UnenforceableError(f"the pattern {pattern!r:.60} cannot be followed: {error}") from None
    return f"({'|'.join(whole)})"
