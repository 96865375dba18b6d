"""All the formats, and which of them a model has."""

from collections.abc import Container

from intelgemm._text.formats import (
    deepseek,
    gemma,
    glm,
    granite,
    harmony,
    hermes,
    kimi,
    llama,
    minimax,
    mistral,
    qwen,
    think,
)
from intelgemm._text.formats.calls import CallFormat
from intelgemm._text.formats.reasoning import ReasoningFormat

# The first whose signs a template holds is its format.
REASONING_FORMATS = [harmony.REASONING, gemma.REASONING, think.THINK, mistral.REASONING]
CALL_FORMATS = [
    harmony.CALLS,
    gemma.CALLS,
    qwen.QWEN,
    glm.GLM,
    minimax.MINIMAX,
    deepseek.V32,
    deepseek.R1,
    deepseek.V31,
    kimi.KIMI,
    mistral.CALLS,
    mistral.LISTED_CALLS,
    granite.GRANITE_3,
    hermes.HERMES,
    llama.LLAMA,
]


def reasoning_format(template: str) -> ReasoningFormat | None:
    return next((each for each in REASONING_FORMATS if any(sign in template for sign in each.signs)), None)


def call_format(template: str, added_tokens: Container[str]) -> CallFormat | None:
    """Some templates were stripped of all about tools. Then the commonest format's tokens show it."""
    for each in CALL_FORMATS:
        if all(sign in template for sign in each.signs):
            return each
    has_the_tokens = "<tool_call>" in added_tokens and "</tool_call>" in added_tokens
    return hermes.HERMES if has_the_tokens else None


def with_its_frames(template: str) -> str:
    """All that may stand in a prompt, beside a user's text."""
    formats = reasoning_format(template), call_format(template, ()) or hermes.HERMES
    return "\n".join([template, *(text for each in formats if each for text in each.literals())])
