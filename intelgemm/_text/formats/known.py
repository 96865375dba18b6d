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
# By `model_type`, for models whose makers give a program in place of a chat template.
TEMPLATES = deepseek.TEMPLATES


def new_call_id() -> str:
    """An id that every family's template takes back. Mistral's are the strictest."""
    return mistral.random_id()


def reasoning_format(template: str) -> ReasoningFormat | None:
    return next((each for each in REASONING_FORMATS if any(sign in template for sign in each.signs)), None)


def call_format(template: str, added_tokens: Container[str]) -> CallFormat | None:
    """The template's format. One that was stripped of all about tools has the commonest, given its tokens."""
    for each in CALL_FORMATS:
        if all(sign in template for sign in each.signs):
            return each
    return hermes.HERMES if hermes.has_its_tokens(added_tokens) else None


def with_its_frames(template: str) -> str:
    """All that may stand in a prompt, beside a user's text."""
    formats = reasoning_format(template), call_format(template, ()) or hermes.HERMES
    return "\n".join([template, *(text for each in formats if each for text in each.literals())])
