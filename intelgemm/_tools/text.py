"""Between a model's tokens and text, and its chat template."""

import json
import re
import secrets
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any, NoReturn

from intelgemm._base import checks
from intelgemm._checkpoints.checkpoint import Checkpoint
from intelgemm._checkpoints.gguf import Gguf

Message = dict[str, str]


def _template_of(checkpoint: Checkpoint, config: dict[str, Any]) -> str | None:
    if not isinstance(checkpoint, Gguf) and (path := checkpoint.place.fetch("chat_template.jinja")):
        return path.read_text(encoding="utf-8-sig")
    template = config.get("chat_template") or checkpoint.side_file("chat_template.json").get("chat_template")
    if isinstance(template, list):  # several, by name
        template = {
            each.get("name"): each.get("template") for each in template if isinstance(each, dict)
        }.get("default")
    return template if isinstance(template, str) else None


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


class Text:
    def __init__(self, checkpoint: Checkpoint) -> None:
        try:
            import jinja2.sandbox  # noqa: F401
            import tokenizers
        except ImportError as error:
            raise ImportError(f"text needs {checks.extra('text')}: {error}") from None
        self._place = checkpoint.place
        if not (description := checkpoint.side_file("tokenizer.json")):
            raise ValueError(f"{self._place} has no tokenizer.json or vocabulary, so it cannot read text")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(json.dumps(description))
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(f"{self._place}: its tokenizer cannot be read: {error!s:.200}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        config = checkpoint.side_file("tokenizer_config.json")
        self.template = _template_of(checkpoint, config)
        self._named_tokens = {
            name: value.get("content") if isinstance(value, dict) else value
            for name, value in (checkpoint.side_file("special_tokens_map.json") | config).items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        # Each special token gets a secret second spelling. Only the template's are turned into it.
        self._secret = secrets.token_hex(12)
        specials = {
            index: token
            for index, token in self._tokenizer.get_added_tokens_decoder().items()
            if token.special
        }
        self._spellings = {token.content: f"<{self._secret}{index}>" for index, token in specials.items()}
        self._tokenizer.add_tokens(
            [
                tokenizers.AddedToken(
                    self._spellings[token.content],
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    normalized=token.normalized,
                )
                for token in specials.values()
            ]
        )
        self._real_ids = {
            self._tokenizer.token_to_id(self._spellings[token.content]): index
            for index, token in specials.items()
        }
        self._specials = "|".join(map(re.escape, sorted(self._spellings, key=len, reverse=True))) or "(?!)"

    def _encode(self, text: str, *, raw: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the text is not valid UTF-8, at character {error.start}") from None
        self._tokenizer.encode_special_tokens = not raw
        return [
            self._real_ids.get(index, index)
            for index in self._tokenizer.encode(text, add_special_tokens=raw).ids
        ]

    def encode(self, text: str) -> list[int]:
        """With no template. A special token that the text spells out is taken as one."""
        return self._encode(text, raw=True)

    def opening_tokens(self) -> list[int]:
        """Those that `encode` puts before any text."""
        encoded = self._tokenizer.encode("a")
        return list(encoded.ids[: encoded.special_tokens_mask.index(0)])

    def encode_chat(self, messages: list[Message]) -> list[int]:
        """Up to where the model's answer starts. A special token that a message spells out stays text."""
        guard = f"~{self._secret}~"
        guarded = [
            message
            | {"content": re.sub(f"(?=(?:{self._specials}))(?s:.)", rf"\g<0>{guard}", message["content"])}
            for message in messages
        ]
        marked = re.sub(self._specials, lambda found: self._spellings[found[0]], self._render(guarded))
        return self._encode(marked.replace(guard, ""), raw=False)

    def _render(self, messages: list[Message]) -> str:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        # Templates are written for the environment that transformers gives them.
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = lambda value, **options: json.dumps(
            value, **{"ensure_ascii": False} | options
        )
        jinja.globals |= {
            "raise_exception": _refuse,
            "strftime_now": lambda form: datetime.now().strftime(form),
        }
        # Its `generation` blocks only mark text for training.
        source = re.sub(r"({%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%})", r"\1with", self.template or "")
        try:
            return jinja.from_string(source).render(
                messages=messages,
                add_generation_prompt=True,
                tools=None,
                documents=None,
                **self._named_tokens,
            )
        except Exception as error:  # a template can raise anything
            raise ValueError(f"{self._place}: its chat template failed: {error!s:.200}") from None

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        """The text of each token, as soon as its characters are whole."""
        from tokenizers.decoders import DecodeStream

        stream = DecodeStream(skip_special_tokens=True)
        return (stream.step(self._tokenizer, token) or "" for token in tokens)
