"""Attributes that are computed on first use, objects that need no copy, and making many objects."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

_Value = TypeVar("_Value")


class once(Generic[_Value]):
    """`functools.cached_property` without its lock, which a forked child could inherit while it is held."""

    def __init__(self, compute: Callable[[Any], _Value]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> _Value:
        if instance is None:  # it was looked up on the class
            return self  # type: ignore[return-value]
        # If two threads race, both get the value that was stored first.
        value: _Value = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value


@contextmanager
def making_many_objects() -> Iterator[None]:
    """Holds off the collector of cycles, which would look through all of them again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Unchanging:
    """A base for objects that never change, so that a copy can be the object itself, as for a tuple."""

    def __copy__(self: _Value) -> _Value:
        return self

    def __deepcopy__(self: _Value, memo: dict[int, object]) -> _Value:
        return self
