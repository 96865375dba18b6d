"""From a prompt and its options to all that its answer needs. None of it needs the weights."""

import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from intelgemm._base import checks
from intelgemm._base.checks import Json
from intelgemm._engine.requests import ContextError, Request
from intelgemm._files.checkpoint import Checkpoint
from intelgemm._files.gguf import Gguf
from intelgemm._models.generation import default_options, token_rules
from intelgemm._models.loading import model_of
from intelgemm._text import messages
from intelgemm._text.chat import ChatEncoder
from intelgemm._text.constraints import Constraint, Demands, Grammars
from intelgemm._text.conversation import Chat
from intelgemm._text.formats import known
from intelgemm._text.marks import Marks
from intelgemm._text.messages import Tool
from intelgemm._text.options import Options
from intelgemm._text.reader import Framing
from intelgemm._text.schemas import Schema, require_shallow
from intelgemm._text.template import sources_of
from intelgemm._text.tokenizer import Tokenizer, require_text

_TAG = re.compile(r"<.+>|\[.+\]|\uff5c.+\uff5c")
_THINKING_SWITCHES = "enable_thinking", "thinking"
_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # in 64 bits, which spreads neighbouring seeds


@dataclass(frozen=True)
class Prepared:
    """The engine's request, and how to guide and read its answer."""

    request: Request
    framing: Framing
    constraint: Constraint | None

    def sibling(self, index: int) -> "Prepared":
        """The same with other draws."""
        seed = (self.request.sampling.seed + index * _GOLDEN_RATIO) % (1 << 64)
        return replace(
            self, request=replace(self.request, sampling=replace(self.request.sampling, seed=seed))
        )


def _callable_tools(choice: Any, tools: list[Tool]) -> tuple[list[Tool], bool]:
    """Those that the answer may call, and whether it must."""
    if choice is None or isinstance(choice, str):
        choice = checks.choice(
            "tool_choice", "auto" if choice is None else choice, ["auto", "none", "required"]
        )
        if choice == "required" and not tools:
            raise ValueError("tool_choice is 'required', but there are no tools")
        return [] if choice == "none" else tools, choice == "required"
    function = messages.object_with("tool_choice", choice, "type", "function").get("function")
    name = messages.object_with("tool_choice.function", function, "name").get("name")
    checks.choice("the name in tool_choice", name, [tool.name for tool in tools])
    return [tool for tool in tools if tool.name == name], True


def _template_variables(encoder: ChatEncoder, options: Options) -> Json:
    template = encoder.template
    given = dict(
        checks.of_type("chat_template_kwargs", options.chat_template_kwargs or {}, dict, "an object")
    )
    require_shallow("chat_template_kwargs", given)
    if options.reasoning_effort is not None:
        effort = require_text("reasoning_effort", options.reasoning_effort)
        switch = next((name for name in _THINKING_SWITCHES if template.reads(name)), None)
        if switch:
            given[switch] = effort != "none"
        if template.reads("reasoning_effort") or not (switch or (effort == "none" and not encoder.reasoning)):
            given["reasoning_effort"] = effort
    if (
        not encoder.reasoning
        and given.get("enable_thinking") is False
        and not template.reads("enable_thinking")
    ):
        del given["enable_thinking"]  # it never reasons anyway
    for name in given:
        if name in ("messages", "tools") or not template.reads(name):
            raise ValueError(f"the model's chat template takes no variable {name!s:.60}")
    return given


class Prompter:
    """Prepares the requests for one model. Any thread may use it."""

    def __init__(self, checkpoint: Checkpoint, chat_template: str | None = None) -> None:
        model = model_of(checkpoint)
        self.context = model.context
        self._vocab_size = model.vocab_size
        self.rules = token_rules(checkpoint, model.vocab_size)
        sources = sources_of(checkpoint) if chat_template is None else {"default": chat_template}
        self.tokenizer = Tokenizer(checkpoint, "".join(map(known.with_its_frames, sources.values())))
        # llama.cpp adds them, so a GGUF file's template may leave them out.
        opening = self.tokenizer.opening_tokens() if isinstance(checkpoint, Gguf) else []
        self._encoders = {
            name: ChatEncoder(source, self.tokenizer, opening) for name, source in sources.items()
        }
        formats = [each for one in self._encoders.values() for each in (one.reasoning, one.calls) if each]
        self._tags = {each: self._tags_in(each.literals()) for each in formats}
        tags = (token for each in self._tags.values() for token in each.values())
        self._grammars = Grammars(
            self.tokenizer, model.vocab_size, {*tags, *self.tokenizer.silent, *self.rules.stops}
        )
        self.defaults = Options.of(default_options(checkpoint))
        try:
            self.check(Options())
        except (TypeError, ValueError) as error:
            raise ValueError(f"{checkpoint.place}: in the model's generation config, {error}") from None

    @property
    def has_template(self) -> bool:
        return "default" in self._encoders

    def _tags_in(self, literals: Iterable[str]) -> dict[str, int]:
        """The tokens with which the model writes these frames."""
        whole, silent = "\0".join(literals), self.tokenizer.silent
        added = self.tokenizer.added_by_text.items()
        return {
            text: token
            for text, token in added
            if text in whole and (token in silent or _TAG.fullmatch(text))
        }

    def _silent_tokens_in(self, stops: tuple[str, ...]) -> dict[str, int]:
        """They print nothing, but a stop string may name them."""
        tags = self._tags_in(stops) if stops else {}
        return {text: token for text, token in tags.items() if token in self.tokenizer.silent}

    def check(self, options: Options) -> None:
        """Those of them that need no prompt."""
        options = options.over(self.defaults)
        options.sampling(self._vocab_size)
        options.stop_strings()
        options.most_tokens()

    def prepare(self, prompt: Any, options: Options, scope: Hashable = None) -> Prepared:
        """`prompt` is a string, its tokens, or messages. Prefixes are shared within one scope and salt."""
        options = options.over(self.defaults)
        sampling, most_tokens = options.sampling(self._vocab_size), options.most_tokens()
        top_logprobs = options.scored_alternatives()
        salt = None if options.cache_salt is None else require_text("cache_salt", options.cache_salt)
        demands = Demands(schema=None if options.schema is None else Schema("the schema", options.schema))
        stops = options.stop_strings()
        if isinstance(prompt, list | tuple) and not (prompt and type(prompt[0]) is int):
            tokens, framing, demands = self._chat(prompt, options, demands, stops)
        else:
            options.require_none_for_chats()
            tokens = self._continuation(prompt)
            framing = Framing(
                Marks(self._silent_tokens_in(stops)), stops, has_schema=demands.schema is not None
            )
        self._require_fit(tokens)
        most_tokens = min(most_tokens, self.context + 1 - len(tokens))
        request = Request(tokens, most_tokens, sampling, top_logprobs, scope=(scope, salt))
        return Prepared(request, framing, self._grammars.compile(framing, demands))

    def _require_fit(self, tokens: list[int]) -> None:
        if not 0 < len(tokens) <= self.context:
            limits = f"from 1 to {self.context} tokens (the model's context)"
            raise (ContextError if tokens else ValueError)(f"the text must have {limits}, got {len(tokens)}")
        for token in (min(tokens), max(tokens)):
            checks.integer("each token of the prompt", token, 0, self._vocab_size - 1)

    def _continuation(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt, self.context)
        if not isinstance(prompt, list | tuple) or set(map(type, prompt)) != {int}:
            raise TypeError(f"the prompt must be a string, tokens or messages, got {type(prompt).__name__}")
        return list(prompt)

    def _encoder(self, has_tools: bool) -> ChatEncoder:
        encoder = (has_tools and self._encoders.get("tool_use")) or self._encoders.get("default")
        if not encoder:
            advice = "give it one with chat_template or --chat-template, or let it continue a string"
            raise ValueError(f"the model has no chat template: {advice}")
        if has_tools and not encoder.calls:
            raise ValueError("tools are refused, since this model's format for calling them is not known")
        return encoder

    def _chat(
        self, given: Any, options: Options, demands: Demands, stops: tuple[str, ...]
    ) -> tuple[list[int], Framing, Demands]:
        if len(given) > self.context:
            raise ContextError(
                f"the model's context is {self.context} tokens, and there are {len(given)} messages"
            )
        tools = messages.checked_tools(options.tools or [])
        callable_tools, must_call = _callable_tools(options.tool_choice, tools)
        is_parallel = options.parallel_tool_calls is None or checks.flag(
            "parallel_tool_calls", options.parallel_tool_calls
        )
        encoder = self._encoder(bool(callable_tools))
        reasoning, calls = encoder.reasoning, encoder.calls if callable_tools else None
        chat = Chat(
            messages.checked_messages(given, reasoning),
            tools if calls else [],
            _template_variables(encoder, options),
        )
        tokens, ending = encoder.encode(chat, self.context)
        tags = {
            text: token for each in (reasoning, calls) if each for text, token in self._tags[each].items()
        }
        framing = Framing(
            marks=Marks(tags | self._silent_tokens_in(stops)),
            stops=stops,
            reasoning=reasoning,
            starts_reasoning=bool(reasoning and ending.endswith(reasoning.opening)),
            drops_a_space=self.tokenizer.adds_a_space,
            calls=calls,
            tools={tool.name: tool.schema for tool in callable_tools},
            is_parallel=is_parallel and not isinstance(options.tool_choice, dict),
            has_schema=demands.schema is not None,
        )
        demands = replace(
            demands,
            strict_tools=frozenset(tool.name for tool in callable_tools if tool.is_strict),
            must_call=must_call,
            may_reason=not (reasoning and ending.endswith(reasoning.closing)),
        )
        return tokens, framing, demands
