"""The fields that all requests for answers share, and the parsing of a body.

Structs check the types. `Options` checks most ranges, for `LLM` and the commands too.
"""

import hashlib
import re
from collections.abc import Collection, Hashable, Mapping
from typing import Annotated, ClassVar, TypeVar

import msgspec
from msgspec import Meta, Struct

from intelgemm._base import checks
from intelgemm._server.errors import HttpError
from intelgemm._text.fields import spelled_key
from intelgemm._text.options import Options

_FIELD_IN_AN_ERROR = re.compile(r"`\$\.(\w+)|field `(\w+)`$")  # as msgspec names a wrong or a missing one


class Fields(Struct, kw_only=True, forbid_unknown_fields=True):
    """A field that we do not know may change the answer."""


class Body(Fields, kw_only=True):
    # Fields that change no answer, and those that change none while they have these values.
    harmless: ClassVar[Collection[str]] = ()
    neutral: ClassVar[Mapping[str, object]] = {}

    model: str | None = None


class AnswerBody(Body, kw_only=True):
    """Every dialect takes these, even if its makers' has only some."""

    harmless = frozenset(
        "metadata store service_tier keep_alive request_id cache_control cache_prompt".split()
    )
    neutral = {
        "skip_special_tokens": True,
        "spaces_between_special_tokens": True,
        "include_stop_str_in_output": False,
        "stop_token_ids": [],
        "use_beam_search": False,
        "length_penalty": 1,
        "repeat_penalty": 1,
        "typical_p": 1,
        "mirostat": 0,
        "priority": 0,
    }

    stream: bool = False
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
    min_tokens: int | None = None
    ignore_eos: bool | None = None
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
            min_tokens=self.min_tokens,
            ignore_eos=self.ignore_eos,
        )


_BodyT = TypeVar("_BodyT", bound=Body)


def unsupported(name: str, why: str = "") -> HttpError:
    problem = f"intelgemm does not apply the field {spelled_key(name)}{why}"
    return HttpError(400, problem, param=name[:60], code="unsupported_parameter")


def require_an_open_turn(add_generation_prompt: bool, continue_final_message: bool | None) -> None:
    if not (add_generation_prompt or continue_final_message):
        raise unsupported("add_generation_prompt", ", unless continue_final_message is true")


def parsed(data: bytes, kind: type[_BodyT]) -> _BodyT:
    """Checks a body. An error about one field has that as its `param`."""
    try:
        given = msgspec.json.decode(data)
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise ValueError(f"the body is not valid JSON: {error}") from None
    checks.of_type("the body", given, dict, "a JSON object")
    fields = {
        name: value
        for name, value in given.items()
        if name not in kind.harmless and value not in (None, kind.neutral.get(name))
    }
    for name in fields:
        if name not in kind.__struct_fields__:
            raise unsupported(name)
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        named = _FIELD_IN_AN_ERROR.search(str(error))
        param = (named[1] or named[2]) if named else None
        raise HttpError(400, f"{error!s:.500}", param) from None
