"""A model's chat template, which runs in a sandbox and within limits."""

import json
import re
import sys
from collections.abc import Callable
from datetime import datetime
from time import monotonic
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

from intelgemm._base.checks import Json
from intelgemm._base.objects import once
from intelgemm._files.checkpoint import Checkpoint
from intelgemm._files.gguf import Gguf
from intelgemm._files.names import TOOL_TEMPLATE
from intelgemm._text.formats import known
from intelgemm._text.hiding import Hiding, translated
from intelgemm._vocabulary.side_files import side_file

if TYPE_CHECKING:
    import jinja2
    from jinja2.runtime import Context

_SECONDS = 5
_MAX_CHARACTERS = 1 << 25
_CODE = re.compile(r"{{.*?}}|{%.*?%}", re.DOTALL)


class TemplateError(ValueError):
    """The template does not take these messages."""


class _LimitError(ValueError):
    """Trying other messages would only take as long again."""


def _stored_sources(checkpoint: Checkpoint) -> dict[str, str]:
    path = None if isinstance(checkpoint, Gguf) else checkpoint.place.fetch("chat_template.jinja")
    if path:
        paths = {"default": path, "tool_use": checkpoint.place.fetch(TOOL_TEMPLATE)}
        return {name: each.read_text(encoding="utf-8-sig") for name, each in paths.items() if each}
    source = side_file(checkpoint, "tokenizer_config.json").get("chat_template")
    source = source or side_file(checkpoint, "chat_template.json").get("chat_template")
    listed = source if isinstance(source, list) else [{"name": "default", "template": source}]
    usable = [each for each in listed if isinstance(each, dict) and isinstance(each.get("template"), str)]
    return {str(each.get("name")): each["template"] for each in usable}


def sources_of(checkpoint: Checkpoint) -> dict[str, str]:
    """A model's templates by name. Most have only `default`, and some also `tool_use`."""
    sources = _stored_sources(checkpoint)
    model_type = str(checkpoint.config.get("model_type"))
    if not sources and model_type in known.TEMPLATES:
        return {"default": known.TEMPLATES[model_type]}
    return sources


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _limited(context: "Context", operator: str, left: Any, right: Any) -> Any:
    """A template's * and **, which could take all memory in one operation."""
    sizes = [len(each) if hasattr(each, "__len__") else abs(each) for each in (left, right)]
    if operator == "**" and max(sizes) > 1024:
        raise _LimitError("a power is too large")
    if operator == "*" and type(left) is not type(right) and sizes[0] * sizes[1] > _MAX_CHARACTERS:
        raise _LimitError("a repetition is too long")
    return left * right if operator == "*" else left**right


def _within_limits(template: "jinja2.Template", variables: Json) -> str:
    """Renders it. A trace function watches the time, since a loop may run for ever and print nothing."""
    deadline = monotonic() + _SECONDS

    def watch(frame: FrameType, *_: object) -> Callable[..., Any] | None:
        if monotonic() > deadline:
            raise _LimitError(f"it took more than {_SECONDS} s")
        return watch if frame.f_code.co_filename == "<template>" else None

    pieces = []
    size = 0
    earlier_tracer = sys.gettrace()
    sys.settrace(watch)
    try:
        for piece in template.generate(variables):
            pieces.append(piece)
            size += len(piece)
            if size > _MAX_CHARACTERS:
                raise _LimitError(f"it gave more than {_MAX_CHARACTERS} characters")
    finally:
        sys.settrace(earlier_tracer)
    return "".join(pieces)


class Template:
    def __init__(self, source: str, named_tokens: dict[str, str]) -> None:
        """`named_tokens` are variables such as `bos_token`."""
        self.source = source
        self._usual = {"add_generation_prompt": True, "tools": None, "documents": None} | named_tokens

    def reads(self, variable: object) -> bool:
        """Whether its code names the variable. A name after a dot or in quotes is a message's field."""
        pattern = rf"""(?<![\w.'"]){re.escape(str(variable))}(?![\w'"])"""
        return any(re.search(pattern, code) for code in _CODE.findall(self.source))

    @once
    def _compiled(self) -> "jinja2.Template":
        from jinja2 import pass_context
        from jinja2.sandbox import SandboxedEnvironment

        @pass_context
        def to_json(context: "Context", value: Any, ensure_ascii: bool = False, **options: Any) -> str:
            hiding: Hiding = context["_hiding"]
            return hiding.hide(
                json.dumps(translated(value, hiding.show), ensure_ascii=ensure_ascii, **options)
            )

        @pass_context
        def from_json(context: "Context", text: str) -> Any:
            hiding: Hiding = context["_hiding"]
            return translated(json.loads(hiding.show(text)), hiding.hide)

        # Templates are written for the environment that transformers gives them. Some that were made for
        # llama.cpp also change their own lists, which are copies here.
        jinja: Any = SandboxedEnvironment(
            extensions=["jinja2.ext.loopcontrols"], trim_blocks=True, lstrip_blocks=True
        )
        jinja.intercepted_binops = {"*", "**"}
        jinja.call_binop = _limited
        jinja.filters.update(tojson=to_json, from_json=from_json)
        jinja.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        # Its `generation` blocks only mark text for training.
        source = re.sub(r"({%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%})", r"\1with", self.source)
        compiled: jinja2.Template = jinja.from_string(source)
        return compiled

    def render(self, variables: Json, hiding: Hiding) -> str:
        """Its text for these variables. What is hidden in the variables stays hidden."""
        try:
            text = _within_limits(self._compiled, self._usual | variables | {"_hiding": hiding})
        except Exception as error:  # a template can raise anything
            kind = ValueError if isinstance(error, _LimitError) else TemplateError
            raise kind(f"the model's chat template failed: {hiding.show(f'{error!s:.200}')}") from None
        return hiding.unescaped(text)
