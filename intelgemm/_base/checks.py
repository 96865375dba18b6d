"""Checks of plain arguments. Each error names the argument, what was given and what is needed."""

import operator
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from numbers import Real
from types import UnionType
from typing import Any

Json = dict[str, Any]
PLANES = {"int8": 1, "int8x2": 2, "int8+": 1}  # for each value of `activations`


def integer(name: str, value: object, low: int, high: int) -> int:
    """Returns any kind of integer from `low` to `high` as an int. A bool is not one."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__} {value!r}")
    number = operator.index(value)
    if not low <= number <= high:
        raise ValueError(f"{name} must be from {low} to {high}, got {number}")
    return number


def real(name: str, value: object, low: float, high: float) -> float:
    """Returns any kind of number from `low` to `high` as a float. NaN is in no range."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {type(value).__name__} {value!r}")
    if not (low <= value and value <= high):  # type: ignore[operator]
        raise ValueError(f"{name} must be from {low:g} to {high:g}, got {value}")
    return float(value)


def of_type(name: str, value: object, kind: type | UnionType | tuple[type, ...], words: str) -> Any:
    """Returns the value if it is a `kind`, which `words` describe, as "a list"."""
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be {words}, got {type(value).__name__}")
    return value


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return value


def choice(name: str, value: object, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")
    return value


def members(name: str, values: object, options: Collection[int], meaning: str) -> list[int]:
    """Returns a non-empty list of integers from `options`. `meaning` describes those, as "the CPUs"."""
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list of integers, got {type(values).__name__} {values!r}")
    numbers = [integer(f"each of {name}", value, 0, 1 << 20) for value in values]
    if not numbers or not set(numbers) <= set(options):
        raise ValueError(f"{name} must name some of {meaning} ({spans(options)}), got {numbers}")
    return numbers


@contextmanager
def starting_threads() -> Iterator[None]:
    """Turns a limit on threads into an OSError. Python's RuntimeError would pass for a bug of ours."""
    try:
        yield
    except RuntimeError as error:
        if "start new thread" not in str(error):
            raise
        raise OSError("cannot start a thread; raise the limit on processes or on memory") from None


def extra(name: str) -> str:
    """Names an optional dependency, and says how to get it."""
    return f'the `{name}` extra (run pip install ".[{name}]" in intelgemm\'s checkout)'


@contextmanager
def importing(name: str, user: str) -> Iterator[None]:
    """Makes an ImportError inside it say that `user` needs the extra of this name."""
    try:
        yield
    except ImportError as error:
        raise ImportError(f"{user} needs {extra(name)}: {error}") from error


def spans(numbers: Iterable[int]) -> str:
    """Numbers as Linux lists them: 0-3,8."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs) or "none"


def listed(names: Iterable[str], most: int = 6) -> str:
    """The first few names, and how many more there are."""
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def printable(text: object) -> str:
    """Spells out control characters, so that no model and no file can command a terminal."""
    return re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", str(text))
