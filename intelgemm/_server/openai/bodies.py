"""The fields that OpenAI's chat completions and text completions share."""

from dataclasses import replace
from typing import Literal

from intelgemm._base.checks import Json
from intelgemm._server.bodies import AnswerBody, Fields
from intelgemm._text.options import Options

HARMLESS = frozenset({*AnswerBody.harmless, "prediction", "prompt_cache_options", "prompt_cache_retention"})


class _StreamOptions(Fields):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None


class JsonSchema(Fields):
    name: str | None = None
    description: str | None = None
    schema: Json | bool | None = None
    strict: bool | None = None


def schema_for(kind: str, given: JsonSchema | None) -> Json | bool | None:
    """For a kind of format."""
    if kind == "text":
        return None
    if kind == "json_object":
        return {"type": "object"}
    if given is None:
        raise ValueError("response_format.json_schema must be given")
    return {} if given.schema is None else given.schema


class _ResponseFormat(Fields, kw_only=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class CompletionBody(AnswerBody, kw_only=True):
    harmless = HARMLESS
    neutral = {  # noqa: RUF012
        **AnswerBody.neutral,
        "echo": False,
        "best_of": 1,
        "suffix": "",
        "modalities": ["text"],
        "verbosity": "medium",
        "add_generation_prompt": True,
    }

    n: int = 1
    stream_options: _StreamOptions | None = None
    response_format: _ResponseFormat | None = None
    max_tokens: int | None = None
    logprobs: bool | int | None = None
    top_logprobs: int | None = None

    def options(self) -> Options:
        wanted = self.response_format
        return replace(
            super().options(),
            max_tokens=self.max_tokens,
            logprobs=self.logprobs,
            top_logprobs=self.top_logprobs,
            schema=schema_for(wanted.type, wanted.json_schema) if wanted else None,
        )
