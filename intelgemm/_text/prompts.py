"""From a prompt and its options to all that its answer needs. None of it needs the weights."""

import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeGuard

from intelgemm._base import checks
from intelgemm._base.checks import Json
from intelgemm._engine.requests import ContextError, Request
from intelgemm._files.checkpoint import Checkpoint
from intelgemm._models.generation import default_options, token_rules
from intelgemm._models.loading import model_of
from intelgemm._text.chat import ChatEncoder
from intelgemm._text.constraints import Constraint, Demands, Grammars
from intelgemm._text.formats import known
from intelgemm._text.formats.calls import CallFormat
from intelgemm._text.formats.reasoning import ReasoningFormat
from intelgemm._text.framing import Framing
from intelgemm._text.marks import Marks
from intelgemm._text.messages import Message, checked_messages
from intelgemm._text.options import Options
from intelgemm._text.rendering import Chat
from intelgemm._text.schemas import Schema, require_shallow
from intelgemm._text.template import sources_of
from intelgemm._text.tokenizer import Tokenizer, require_text
from intelgemm._text.tools import checked_choice, checked_tools

_TAG = re.compile(r"<.+>|\[.+\]|\uff5c.+\uff5c")
_THINKING_SWITCHES = "enable_thinking", "thinking"
# A model that does not know of the schema wants to answer in prose. Kept from that, it calls for ever.
_CALLS_OR_JSON = (
    "Call tools as you need them. Then give your final answer as JSON that fits this JSON Schema:\n"
)
_LEAST_COUNTABLE = 1 << 17  # tokens
_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # in 64 bits, which spreads neighbouring seeds


@dataclass(frozen=True)
class Prepared:
    """The engine's request, and how to guide and read its answer."""

    request: Request
    framing: Framing
    constraint: Constraint | None
    streams_calls: bool = False  # their arguments come in parts

    def sibling(self, index: int) -> "Prepared":
        """The same request with other draws."""
        seed = (self.request.sampling.seed + index * _GOLDEN_RATIO) % (1 << 64)
        sampling = replace(self.request.sampling, seed=seed)
        return replace(self, request=replace(self.request, sampling=sampling))


class _Encoded(NamedTuple):
    """A prompt's tokens, and what follows from it for its answer."""

    tokens: list[int]
    framing: Framing
    demands: Demands


def _thinking_switch(encoder: ChatEncoder) -> str | None:
    return next((name for name in _THINKING_SWITCHES if encoder.template.reads(name)), None)


def _effort_variables(encoder: ChatEncoder, effort: str) -> Json:
    """The template's variables that stand for a `reasoning_effort`."""
    variables: Json = {}
    switch = _thinking_switch(encoder)
    if switch:
        variables[switch] = effort != "none"
    is_met = switch is not None or (effort == "none" and not encoder.reasoning)
    if encoder.template.reads("reasoning_effort") or not is_met:  # if it does not read it, that is refused
        variables["reasoning_effort"] = effort
    return variables


def _template_variables(encoder: ChatEncoder, options: Options) -> Json:
    """The variables that the options set. One that the template does not read is refused."""
    given = checks.of_type("chat_template_kwargs", options.chat_template_kwargs or {}, dict, "an object")
    require_shallow("chat_template_kwargs", given)
    variables = dict(given)
    if options.reasoning_effort is not None:
        variables |= _effort_variables(encoder, require_text("reasoning_effort", options.reasoning_effort))
    turns_reasoning_off = variables.get("enable_thinking") is False
    if turns_reasoning_off and not encoder.reasoning and not encoder.template.reads("enable_thinking"):
        del variables["enable_thinking"]  # it never reasons anyway
    for name in variables:
        if name in ("messages", "tools") or not encoder.template.reads(name):
            raise ValueError(f"the model's chat template takes no variable {name!s:.60}")
    return variables


def _allows_parallel_calls(options: Options) -> bool:
    if options.parallel_tool_calls is not None:
        checks.flag("parallel_tool_calls", options.parallel_tool_calls)
    names_one_function = isinstance(options.tool_choice, dict)
    return options.parallel_tool_calls is not False and not names_one_function


def _require_continuable(last: Message, reasoning: ReasoningFormat | None, is_constrained: bool) -> None:
    if last.role != "assistant" or last.calls:
        raise ValueError("only a last message of the assistant, without tool calls, can be continued")
    if reasoning and last.content.lstrip().startswith(reasoning.opening):
        raise ValueError("a message cannot be continued within its reasoning")
    if is_constrained:
        raise ValueError("a message cannot be continued under a schema, or where a call is required")


def _is_a_chat(prompt: object) -> TypeGuard[Sequence[object]]:
    return isinstance(prompt, list | tuple) and not (prompt and type(prompt[0]) is int)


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
        opening = self.tokenizer.opening_tokens() if checkpoint.is_from_gguf else []
        self._encoders = {
            name: ChatEncoder(source, self.tokenizer, opening) for name, source in sources.items()
        }
        self._tags: dict[ReasoningFormat | CallFormat, dict[str, int]] = {}
        for encoder in self._encoders.values():
            for each in (encoder.reasoning, encoder.calls):
                if each:
                    self._tags[each] = self._tags_in(each.literals())
        tag_tokens = (token for tags in self._tags.values() for token in tags.values())
        special = {*tag_tokens, *self.tokenizer.silent, *self.rules.stops}
        self._grammars = Grammars(self.tokenizer, model.vocab_size, special)
        self.defaults = Options.of(default_options(checkpoint))
        try:
            self.set_defaults(Options())
        except (TypeError, ValueError) as error:
            raise ValueError(f"{checkpoint.place}: in the model's generation config, {error}") from None

    @property
    def template(self) -> str | None:
        """The text of the model's usual chat template."""
        encoder = self._encoders.get("default")
        return encoder.template.source if encoder else None

    @property
    def most_countable(self) -> int:
        """The most tokens that are counted. A client counts a text to learn by how much it is too long."""
        return max(2 * self.context, _LEAST_COUNTABLE)

    def thinking_variables(self, is_on: bool | None, effort: str | None) -> Json:
        """Those of the template's variables that stand for these wishes, as far as it has any."""
        encoder = self._encoder(has_tools=False)
        variables: Json = {}
        switch = _thinking_switch(encoder)
        if switch and is_on is not None:
            variables[switch] = is_on
        if effort and encoder.template.reads("reasoning_effort"):
            variables["reasoning_effort"] = effort
        return variables

    def _tags_in(self, literals: Iterable[str]) -> dict[str, int]:
        """The tokens with which the model writes these frames."""
        whole = "\0".join(literals)
        return {
            text: token
            for text, token in self.tokenizer.added_by_text.items()
            if text in whole and (token in self.tokenizer.silent or _TAG.fullmatch(text))
        }

    def _marks(self, stops: tuple[str, ...], *formats: ReasoningFormat | CallFormat | None) -> Marks:
        """Marks for the formats' tags, and for the tokens that print nothing but that a stop string names."""
        tags: dict[str, int] = {}
        for each in formats:
            if each:
                tags |= self._tags[each]
        if stops:
            named = self._tags_in(stops)
            tags |= {text: token for text, token in named.items() if token in self.tokenizer.silent}
        return Marks(tags)

    def set_defaults(self, options: Options) -> None:
        """For requests that do not give these. They are checked, as far as that needs no prompt."""
        options = options.over(self.defaults)
        options.sampling(self._vocab_size)
        options.stop_strings()
        options.most_tokens()
        self.defaults = options

    def prepare(self, prompt: object, options: Options, scope: Hashable = None) -> Prepared:
        """`prompt` is a string, its tokens, or messages. Prefixes are shared within one scope and salt."""
        options = options.over(self.defaults)
        sampling = options.sampling(self._vocab_size)
        most_tokens = options.most_tokens()
        top_logprobs = options.scored_alternatives()
        salt = None if options.cache_salt is None else require_text("cache_salt", options.cache_salt)
        schema = None if options.schema is None else Schema("the schema", options.schema)
        stops = options.stop_strings()
        if _is_a_chat(prompt):
            tokens, framing, demands = self._chat(prompt, options, schema, stops, self.context)
        else:
            options.require_no_chat_options()
            tokens, framing, demands = self._continuation(prompt, schema, stops)
        self._require_fit(tokens)
        most_tokens = min(most_tokens, self.context + 1 - len(tokens))
        request = Request(tokens, most_tokens, sampling, top_logprobs, (scope, salt), options.is_on("echo"))
        return Prepared(request, framing, self._grammars.compile(framing, demands))

    def tokens_of_chat(self, messages: Sequence[object], options: Options) -> list[int]:
        """They need not fit the context."""
        schema = None if options.schema is None else Schema("the schema", options.schema)
        return self._chat(messages, options.over(self.defaults), schema, (), self.most_countable).tokens

    def require_known(self, tokens: list[int]) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            checks.integer("each token of the prompt", token, 0, self._vocab_size - 1)

    def _require_fit(self, tokens: list[int]) -> None:
        if not tokens:
            raise ValueError(f"the text must have from 1 to {self.context} tokens, got 0")
        if len(tokens) > self.context:
            raise ContextError(self.context, f"{len(tokens)} tokens > {self.context} maximum")
        self.require_known(tokens)

    def _continuation(self, prompt: object, schema: Schema | None, stops: tuple[str, ...]) -> _Encoded:
        if isinstance(prompt, str):
            tokens = self.tokenizer.encode(prompt, self.context)
        elif isinstance(prompt, list | tuple) and set(map(type, prompt)) == {int}:
            tokens = list(prompt)
        else:
            raise TypeError(f"the prompt must be a string, tokens or messages, got {type(prompt).__name__}")
        framing = Framing(self._marks(stops), stops, has_schema=schema is not None)
        return _Encoded(tokens, framing, Demands(schema))

    def _encoder(self, has_tools: bool) -> ChatEncoder:
        name = "tool_use" if has_tools and "tool_use" in self._encoders else "default"
        encoder = self._encoders.get(name)
        if not encoder:
            advice = "give it one with chat_template or --chat-template, or let it continue a string"
            raise ValueError(f"the model has no chat template: {advice}")
        if has_tools and not encoder.calls:
            raise ValueError("tools are refused, since this model's format for calling them is not known")
        return encoder

    def _chat(
        self,
        given: Sequence[object],
        options: Options,
        schema: Schema | None,
        stops: tuple[str, ...],
        limit: int,
    ) -> _Encoded:
        if len(given) > limit:
            raise ContextError(limit, f"there are {len(given)} messages")
        tools = checked_tools(options.tools or [])
        choice = checked_choice(options.tool_choice, tools)
        is_parallel = _allows_parallel_calls(options)
        encoder = self._encoder(has_tools=bool(choice.tools))
        reasoning = encoder.reasoning
        calls = encoder.calls if choice.tools else None
        chat = Chat(
            messages=checked_messages(given, reasoning),
            tools=tools if calls else [],
            variables=_template_variables(encoder, options),
            advice=_CALLS_OR_JSON + schema.text if schema and calls and not choice.must_call else "",
            continues=options.is_on("continue_final_message"),
        )
        if chat.continues:
            _require_continuable(
                chat.messages[-1], reasoning, is_constrained=schema is not None or choice.must_call
            )
        prompt = encoder.encode(chat, limit)
        framing = Framing(
            marks=self._marks(stops, reasoning, calls),
            stops=stops,
            reasoning=reasoning,
            starts_reasoning=reasoning is not None and prompt.ending.endswith(reasoning.opening),
            drops_a_space=self.tokenizer.adds_a_space and not chat.continues,
            calls=calls,
            tools={tool.name: tool.schema for tool in choice.tools},
            is_parallel=is_parallel,
            has_schema=schema is not None,
        )
        demands = Demands(
            schema=schema,
            strict_tools=frozenset(tool.name for tool in choice.tools if tool.is_strict),
            must_call=choice.must_call,
            may_reason=reasoning is None or not prompt.ending.endswith(reasoning.closing),
        )
        return _Encoded(prompt.tokens, framing, demands)
