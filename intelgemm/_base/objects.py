"""Attributes that are computed on first use, and objects that need no copy."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

_Value = TypeVar("_Value")


class once(Generic[_Value]):
    """`functools.cached_property` without its lock, which a forked child could inherit while it is held."""

    def __init__(self, compute: Callable[[Any], _Value]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: Any = None) -> _Value:
        value: Any = self
        if instance is not None:
            value = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value  # type: ignore[no-any-return]


class Unchanging:
    """It never changes, so a copy can be the object itself, as for a tuple."""

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self
