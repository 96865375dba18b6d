"""From a prompt and its options to a checked request. None of it needs the weights."""

import copy
import re
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any

from intelgemm._base import checks
from intelgemm._checkpoints.checkpoint import Checkpoint
from intelgemm._decoder.generation import default_options, stop_tokens
from intelgemm._decoder.loading import model_of
from intelgemm._text import formats, messages
from intelgemm._text.choosing import Choosing
from intelgemm._text.grammar import Constraint, Grammars
from intelgemm._text.splitting import Framing
from intelgemm._text.template import Template, source_of
from intelgemm._text.tokenizer import ContextError, Tokenizer, require_text

OPTIONS = """max_tokens temperature top_k top_p min_p seed stop logit_bias draft repetition_penalty
presence_penalty frequency_penalty logprobs top_logprobs schema""".split()
CHAT_OPTIONS = "tools", "tool_choice", "parallel_tool_calls", "reasoning_effort", "chat_template_kwargs"
_MAX_STOPS, _MAX_STOP_LENGTH = 16, 1024


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_tokens: int
    choosing: Choosing
    framing: Framing
    constraint: Constraint | None

    def sibling(self, index: int) -> "Request":
        """The same with other draws."""
        choosing = copy.copy(self.choosing)
        choosing.sampling = copy.copy(choosing.sampling)
        choosing.sampling.seed = (choosing.sampling.seed + index * 0x9E3779B97F4A7C15) % (1 << 64)
        return replace(self, choosing=choosing)


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _stop_strings(given: Any) -> tuple[str, ...]:
    stops = tuple(given) if isinstance(given, list | tuple) else (given,)
    checks.integer("the number of stop strings", len(stops), 0, _MAX_STOPS)
    for stop in stops:
        checks.integer("the length of a stop string", len(require_text("stop", stop)), 1, _MAX_STOP_LENGTH)
    return stops


def _forced(choice: Any, tools: dict[str, checks.Json]) -> dict[str, checks.Json]:
    """The tools of which the answer must call one."""
    if isinstance(choice, str):
        if checks.choice("tool_choice", choice, ["auto", "none", "required"]) == "required" and not tools:
            raise ValueError("tool_choice is 'required', but there are no tools")
        return tools if choice == "required" else {}
    function = messages.object_with("tool_choice", choice, "type", "function").get("function")
    name = messages.object_with("tool_choice.function", function, "name").get("name")
    return {name: tools[checks.choice("the name in tool_choice", name, tools)]}  # type: ignore[dict-item]


class Requests:
    """Makes the requests for one model."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        model = model_of(checkpoint)
        self.context, self._vocab_size = model.context, model.vocab_size
        sources = source_of(checkpoint)
        self.tokenizer = Tokenizer(checkpoint, "".join(sources.values()))
        self.templates = {name: Template(checkpoint, own, self.tokenizer) for name, own in sources.items()}
        self._grammars = Grammars(self.tokenizer, model.vocab_size, stop_tokens(checkpoint))
        self.defaults = _given(default_options(checkpoint))
        try:
            Choosing(self.defaults, model.vocab_size)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{checkpoint.place}: in the model's generation config, {error}") from None

    def choosing(self, options: dict[str, Any]) -> Choosing:
        greedy = {"temperature": 0.0} if options.get("draft") else {}
        return Choosing(self.defaults | greedy | _given(options), self._vocab_size)

    def make(self, prompt: Any, options: dict[str, Any]) -> Request:
        """`prompt` is a string, its tokens, or messages."""
        for name in options.keys() - {*OPTIONS, *CHAT_OPTIONS}:
            close = get_close_matches(name, [*OPTIONS, *CHAT_OPTIONS], n=1)
            raise TypeError(f"there is no option {name}" + (f"; the closest is {close[0]}" if close else ""))
        options = _given(options)
        choosing, stops = self.choosing(options), _stop_strings(options.get("stop", ()))
        most = checks.integer("max_tokens", (self.defaults | options).get("max_tokens", 1 << 60), 1, 1 << 60)
        if isinstance(prompt, list | tuple) and not (prompt and type(prompt[0]) is int):
            tokens, framing, constraint = self._chat(prompt, options)
        else:
            tokens, framing, constraint = self._continuation(prompt, options), Framing(), None
        if not 0 < len(tokens) <= self.context:
            limits = f"from 1 to {self.context} tokens (the model's context)"
            raise (ContextError if tokens else ValueError)(f"the text must have {limits}, got {len(tokens)}")
        for token in (min(tokens), max(tokens)):
            checks.integer("each token of the prompt", token, 0, self._vocab_size - 1)
        if "schema" in options and not constraint:
            noise = framing.reasoning.noise if framing.reasoning else ()
            constraint = self._grammars.for_schema(options["schema"], "".join(noise[:1]))
        most = min(most, self.context + 1 - len(tokens))
        return Request(tokens, most, choosing, replace(framing, stops=stops), constraint)

    def _continuation(self, prompt: Any, options: dict[str, Any]) -> list[int]:
        if given := options.keys() & CHAT_OPTIONS:
            raise ValueError(f"{min(given)} needs messages, and the prompt is a string")
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt, self.context)
        if not isinstance(prompt, list | tuple) or set(map(type, prompt)) != {int}:
            raise TypeError(f"the prompt must be a string, tokens or messages, got {type(prompt).__name__}")
        return list(prompt)

    def _variables(self, template: str, options: dict[str, Any]) -> dict[str, Any]:
        given = options.get("chat_template_kwargs", {})
        checks.of_type("chat_template_kwargs", given, dict, "an object")
        if "reasoning_effort" in options:
            effort = require_text("reasoning_effort", options["reasoning_effort"])
            is_switch = effort == "none" and "enable_thinking" in template
            given = given | ({"enable_thinking": False} if is_switch else {"reasoning_effort": effort})
        for name in given:
            if name in ("messages", "tools") or name not in re.findall(r"\w+", template):
                raise ValueError(f"the model's chat template takes no variable {name!s:.60}")
        return dict(given)

    def _chat(self, given: Any, options: dict[str, Any]) -> tuple[list[int], Framing, Constraint | None]:
        tools, choice = messages.schemas_of(options.get("tools", [])), options.get("tool_choice", "auto")
        forced, tools = _forced(choice, tools), {} if choice == "none" else tools
        if not (template := self.templates.get("tool_use" if tools else "") or self.templates.get("default")):
            raise ValueError("the model has no chat template, so it can only continue a string")
        if tools and "schema" in options:
            raise ValueError("a schema or response_format cannot go with tools, unless tool_choice is 'none'")
        calls = formats.calls_of(template.source) if tools else None
        if tools and not calls:
            raise ValueError("tools are refused, since this model's format for calling them is not known")
        variables = self._variables(template.source, options)
        variables["messages"] = messages.checked_messages(given, template.source)
        variables |= {"tools": options["tools"]} if tools else {}
        tokens, text = template.encode(variables, self.context)
        if not all(name in text for name in tools):
            raise ValueError("tools are refused, since this model's chat template leaves them out")
        reasoning = formats.reasoning_of(template.source)
        starts_reasoning = bool(reasoning and text.rstrip().endswith(reasoning.opening))
        most = None if checks.flag("parallel_tool_calls", options.get("parallel_tool_calls", True)) else 1
        framing = Framing(reasoning, starts_reasoning, self.tokenizer.adds_a_space, calls, tools, most)
        is_strict = any(tool["function"].get("strict") for tool in options.get("tools", []))
        if not calls or not (forced or is_strict):
            return tokens, framing, None
        return tokens, framing, self._grammars.for_one_call(calls, forced or tools, is_lazy=not forced)
