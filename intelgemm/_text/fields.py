"""Checks the objects within a request, such as messages and tools, against msgspec structs."""

from collections.abc import Collection
from typing import TypeVar

import msgspec

from intelgemm._base import checks
from intelgemm._base.checks import Json
from intelgemm._text.tokenizer import require_text

_StructT = TypeVar("_StructT", bound=msgspec.Struct)


def spelled_key(key: object) -> str:
    """For an error. One that is no name is quoted, which keeps it out of the server's log."""
    text = f"{key!s:.60}"
    return text if text.isidentifier() else repr(text)


def given_fields(name: str, value: object, known: Collection[str]) -> Json:
    """An object's fields, of which all must be known.

    Clients send a reply back with every field of its type, so nulls and unknown empty lists are left out.
    """
    fields = checks.of_type(name, value, dict, "an object")
    given = {key: each for key, each in fields.items() if each is not None and (key in known or each != [])}
    unknown = [spelled_key(key) for key in given if key not in known]
    if unknown:
        raise ValueError(f"{name} has {checks.listed(unknown)}, which intelgemm does not apply")
    return given


def as_struct(name: str, value: object, kind: type[_StructT]) -> _StructT:
    """An object's given fields. A field that is missing or has the wrong type raises TypeError."""
    fields = given_fields(name, value, kind.__struct_fields__)
    for key, each in fields.items():
        if isinstance(each, str):  # msgspec would let a lone surrogate through
            fields[key] = require_text(f"{name}.{key}", each)
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$")
        raise TypeError(f"{name}{path.removesuffix('`')}: {problem}") from None
