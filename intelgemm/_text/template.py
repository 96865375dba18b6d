"""A model's chat template, which turns messages into a prompt.

A *marker* is a token with which a template frames a turn. No message may spell one. So before rendering, one
sign of each marker is *hidden* in the messages: it becomes a lone surrogate, which no valid text has. That
tells which markers are the template's own. The plain rendering is used whenever it has just those.
"""

import json
import re
import sys
from collections.abc import Callable
from datetime import datetime
from time import monotonic
from typing import Any, NoReturn

from intelgemm._checkpoints.checkpoint import Checkpoint
from intelgemm._checkpoints.gguf import Gguf
from intelgemm._checkpoints.names import TOOL_TEMPLATE
from intelgemm._text.tokenizer import Tokenizer, require_text

_SECONDS, _MAX_CHARACTERS = 5, 1 << 25
_FIRST_STAND_IN = 0xDBC0


def source_of(checkpoint: Checkpoint) -> dict[str, str]:
    """By name. Most models have only `default`, and some also `tool_use`."""
    if not isinstance(checkpoint, Gguf) and (path := checkpoint.place.fetch("chat_template.jinja")):
        paths = {"default": path, "tool_use": checkpoint.place.fetch(TOOL_TEMPLATE)}
        return {name: own.read_text(encoding="utf-8-sig") for name, own in paths.items() if own}
    source = checkpoint.side_file("tokenizer_config.json").get("chat_template")
    source = source or checkpoint.side_file("chat_template.json").get("chat_template")
    listed = source if isinstance(source, list) else [{"name": "default", "template": source}]
    usable = [each for each in listed if isinstance(each, dict) and isinstance(each.get("template"), str)]
    return {str(each.get("name")): each["template"] for each in usable}


def _translated(value: Any, translate: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_translated(key, translate): _translated(each, translate) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_translated(each, translate) for each in value]
    return translate(value) if isinstance(value, str) else value


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _limited(context: Any, operator: str, left: Any, right: Any) -> Any:
    sizes = [len(each) if hasattr(each, "__len__") else abs(each) for each in (left, right)]
    if operator == "**" and max(sizes) > 1024:
        _refuse("a power is too large")
    if operator == "*" and type(left) is not type(right) and sizes[0] * sizes[1] > _MAX_CHARACTERS:
        _refuse("a repetition is too long")
    return left * right if operator == "*" else left**right


def _within_limits(template: Any, variables: dict[str, Any]) -> str:
    deadline, tracer = monotonic() + _SECONDS, sys.gettrace()

    def watch(frame: Any, *_: Any) -> Any:
        if monotonic() > deadline:
            _refuse(f"it took more than {_SECONDS} s")
        return watch if frame.f_code.co_filename == "<template>" else None

    pieces, size = [], 0
    sys.settrace(watch)
    try:
        for piece in template.generate(variables):
            pieces.append(piece)
            if (size := size + len(piece)) > _MAX_CHARACTERS:
                _refuse(f"it gave more than {_MAX_CHARACTERS} characters")
    finally:
        sys.settrace(tracer)
    return "".join(pieces)


class Template:
    def __init__(self, checkpoint: Checkpoint, source: str, tokenizer: Tokenizer) -> None:
        self.source, self._tokenizer, self._compiled = source, tokenizer, None
        # llama.cpp adds them, so a GGUF file's template may leave them out.
        self._opening = tokenizer.opening_tokens() if isinstance(checkpoint, Gguf) else []
        found = (re.search(r"[^\w\s]", marker) for marker in tokenizer.markers.values())
        # Bars too, since a template may put < and > around a name, and what could pass for repr's escapes.
        signs = sorted({sign[0] for sign in found if sign} | {"|", "\uff5c", "\\"})[:64]
        self._hiding = {ord(sign): _FIRST_STAND_IN + index for index, sign in enumerate(signs)}
        self._showing = {hidden: sign for sign, hidden in self._hiding.items()}

    def _to_json(self, value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        shown = _translated(value, lambda text: text.translate(self._showing))
        return json.dumps(shown, ensure_ascii=ensure_ascii, **options).translate(self._hiding)

    def _compile(self) -> Any:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        # Templates are written for the environment that transformers gives them.
        options: dict[str, Any] = {"trim_blocks": True, "lstrip_blocks": True}
        jinja: Any = ImmutableSandboxedEnvironment(extensions=["jinja2.ext.loopcontrols"], **options)
        jinja.intercepted_binops, jinja.call_binop = {"*", "**"}, _limited
        jinja.filters["tojson"] = self._to_json
        jinja.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        # Its `generation` blocks only mark text for training.
        source = re.sub(r"({%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%})", r"\1with", self.source)
        return jinja.from_string(source)

    def _render(self, variables: dict[str, Any]) -> str:
        try:
            self._compiled = template = self._compiled or self._compile()
            usual = {"add_generation_prompt": True, "tools": None, "documents": None}
            return _within_limits(template, usual | self._tokenizer.by_role | variables)
        except Exception as error:  # a template can raise anything
            cause = f"{error!s:.200}".translate(self._showing)
            raise ValueError(f"the model's chat template failed: {cause}") from None

    def encode(self, variables: dict[str, Any], limit: int) -> tuple[list[int], str]:
        """The tokens up to where the model's answer starts, and their text."""
        hidden = _translated(variables, lambda text: require_text("a message", text).translate(self._hiding))
        rendered = re.sub(r"\\u(db[c-f][0-9a-f])", self._unescaped, self._render(hidden))  # repr escapes them
        text, markers = rendered.translate(self._showing), self._tokenizer.markers
        tokens = self._tokenizer.encode_rendered(text, lambda span: text[span] == rendered[span], limit)
        if hidden != variables and (plain := self._render(variables).translate(self._showing)) != text:
            others = self._tokenizer.encode_rendered(plain, lambda span: True, limit)
            if [id for id in others if id in markers] == [id for id in tokens if id in markers]:
                tokens, text = others, plain
        return (tokens if tokens[: len(self._opening)] == self._opening else self._opening + tokens), text

    def _unescaped(self, escape: re.Match[str]) -> str:
        return chr(code) if (code := int(escape[1], 16)) in self._showing else escape[0]
