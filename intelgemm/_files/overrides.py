"""What a user says about a model, in place of what its files say."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from intelgemm import _core
from intelgemm._base import checks
from intelgemm._base.checks import Json


@dataclass(frozen=True)
class Overrides:
    settings: Mapping[str, Any] = field(default_factory=dict)  # None drops one
    context: int | None = None

    @classmethod
    def of(cls, settings: Any, context: Any) -> "Overrides":
        checks.of_type("settings", settings, Mapping | None, "a dict")
        for name in settings or ():
            checks.of_type("each key of settings", name, str, "a string")
        if context is not None:
            context = checks.integer("context", context, 1, _core.MAX_POSITIONS)
        return cls(dict(settings or {}), context)

    def applied_to(self, values: Json, new: Json | None = None) -> Json:
        """Changes the settings that `values` has, and adds those of `new`."""
        changes = {name: value for name, value in self.settings.items() if name in values} | (new or {})
        for name, value in changes.items():
            values = _changed(values, name, value)
        return values


def _changed(values: Json, name: str, value: object) -> Json:
    """A copy with one setting changed. A name with a dot may lead into a group of settings."""
    group, _, inner = name.partition(".")
    if inner and name not in values and isinstance(values.get(group), dict):
        return values | {group: _changed(values[group], inner, value)}
    if value is None:
        return {other: kept for other, kept in values.items() if other != name}
    return values | {name: value}


NO_OVERRIDES = Overrides()


def how_to_drop(name: str) -> str:
    return f'to run without it, pass settings={{"{name:.60}": None}} or --set {name:.60}=null'
