"""The fields that OpenAI's requests share, and the parsing of a body.

Structs check the types. `Options` checks most ranges, for `LLM` and the commands too.
"""

import hashlib
import re
from collections.abc import Hashable
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from intelgemm._base import checks
from intelgemm._base.checks import Json
from intelgemm._server.errors import HttpError
from intelgemm._text.options import Options

# These change no answer.
_HARMLESS = {
    "metadata",
    "store",
    "service_tier",
    "prediction",
    "prompt_cache_options",
    "prompt_cache_retention",
}
# These change none while they have these values.
_NEUTRAL = {"echo": False, "best_of": 1, "suffix": "", "modalities": ["text"], "verbosity": "medium"}
_FIELD_IN_AN_ERROR = re.compile(r"`\$\.(\w+)|field `(\w+)`$")  # as msgspec names a wrong or a missing one


class _Fields(Struct, kw_only=True, forbid_unknown_fields=True):
    """A field that we do not know may change the answer."""


class _StreamOptions(_Fields):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class _JsonSchema(_Fields):
    name: str | None = None
    description: str | None = None
    schema: Json | bool | None = None
    strict: bool | None = None


class _ResponseFormat(_Fields, kw_only=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None

    def schema(self) -> Json | bool | None:
        if self.type == "text":
            return None
        if self.type == "json_object":
            return {"type": "object"}
        if self.json_schema is None:
            raise ValueError("response_format.json_schema must be given")
        return {} if self.json_schema.schema is None else self.json_schema.schema


class Body(_Fields, kw_only=True):
    model: str | None = None
    n: int = 1
    stream: bool = False
    stream_options: _StreamOptions | None = None
    response_format: _ResponseFormat | None = None
    max_tokens: int | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    draft: int | None = None
    stop: str | list[str] | None = None
    logprobs: bool | int | None = None
    top_logprobs: int | None = None
    # Prefixes are shared only among requests that agree on all of these.
    cache_salt: str | None = None
    prompt_cache_key: str | None = None
    user: str | None = None
    safety_identifier: str | None = None

    def scope(self, identity: Hashable) -> Hashable:
        names = self.cache_salt, self.prompt_cache_key, self.user, self.safety_identifier
        return identity, hashlib.sha256(msgspec.json.encode(names)).digest()

    def _unsigned_seed(self) -> int | None:
        """Clients send both signed and unsigned ones, which is more than msgspec's bounds can hold."""
        if self.seed is None:
            return None
        return checks.integer("seed", self.seed, -1 << 63, (1 << 64) - 1) % (1 << 64)

    def options(self) -> Options:
        return Options(
            max_tokens=self.max_tokens,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            seed=self._unsigned_seed(),
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias,
            draft=self.draft,
            stop=self.stop,
            logprobs=self.logprobs,
            top_logprobs=self.top_logprobs,
            schema=self.response_format.schema() if self.response_format else None,
        )


_BodyT = TypeVar("_BodyT", bound=Body)


def _matters(name: str, value: object) -> bool:
    return name not in _HARMLESS and value not in (None, _NEUTRAL.get(name))


def parsed(data: bytes, kind: type[_BodyT]) -> _BodyT:
    """Checks a body. An error about one field has that as its `param`."""
    try:
        given = msgspec.json.decode(data)
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise ValueError(f"the body is not valid JSON: {error}") from None
    checks.of_type("the body", given, dict, "a JSON object")
    fields = {name: value for name, value in given.items() if _matters(name, value)}
    for name in fields:
        if name not in kind.__struct_fields__:
            problem = f"intelgemm does not apply the field {name:.60}"
            raise HttpError(400, problem, param=name[:60], code="unsupported_parameter")
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        named = _FIELD_IN_AN_ERROR.search(str(error))
        param = (named[1] or named[2]) if named else None
        raise HttpError(400, f"{error!s:.500}", param) from None
