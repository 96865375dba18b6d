"""Between a model's tokens and text."""

import json
import re
from collections.abc import Collection, Iterable
from itertools import pairwise
from typing import Any

from intelgemm._base import checks
from intelgemm._base.checks import Json
from intelgemm._base.objects import once
from intelgemm._engine.requests import ContextError
from intelgemm._files.checkpoint import Checkpoint
from intelgemm._vocabulary.gguf import SPACE
from intelgemm._vocabulary.splitters import LETTERS
from intelgemm._vocabulary.token_files import TokenFiles

_BYTE_OF = {letter: bytes([byte]) for byte, letter in LETTERS.items()}
_BARRED = re.compile(r"<[|\uff5c].+[|\uff5c]>")
_LONG = 1 << 15  # characters
_TOKENS_AT_A_CUT = 16  # the most by which cutting a text there can raise its count


def require_text(name: str, text: Any) -> str:
    checks.of_type(name, text, str, "a string")
    try:
        return str(text.encode(), "utf-8")  # of an enum, its value
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} is not valid UTF-8, at character {error.start}") from None


def _mark_special_tokens(description: Json, named: Collection[str], template: str) -> None:
    """A token becomes special if the template can write it: by name, as `<|role|>`, or by spelling it."""
    for token in description["added_tokens"]:
        text = token["content"]
        can_be_written = text in template or text in named or _BARRED.fullmatch(text)
        is_more_than_a_word = re.search(r"[^\w\s]", text)
        if can_be_written and is_more_than_a_word:
            token["special"] = True


def _completed(files: TokenFiles, added: dict[int, Json], template: str) -> Json:
    """tokenizer.json, with what transformers takes from the files beside it."""
    description: Json = files.description | {
        "added_tokens": list(added.values()),
        "truncation": None,
        "padding": None,
    }
    _mark_special_tokens(description, files.by_role.values(), template)
    vocabulary = description["model"]["vocab"]
    if isinstance(vocabulary, dict):
        for token in added.values():
            vocabulary.setdefault(token["content"], token["id"])  # or the library would number them anew
    if files.config.get("legacy") is False and "Prepend" in str(description.get("normalizer")):
        scheme = "never" if files.config.get("add_prefix_space") is False else "first"
        spaces = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": False}
        description |= {"normalizer": None, "pre_tokenizer": spaces}
    return description


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint, template: str = "") -> None:
        """`template` is the text of the chat templates, which shows the tokens that are markers."""
        with checks.importing("text", "text"):
            import tokenizers
        files = TokenFiles(checkpoint)
        if not files.description:
            raise ValueError(f"{checkpoint.place} has no tokenizer.json or vocabulary for text")
        self.by_role = files.by_role
        try:
            self.added = files.added()
            # The files call these special, so answers leave them out.
            self.silent = {id for id, token in self.added.items() if token["special"]}
            description = _completed(files, self.added, template)
            self.json = json.dumps(description)
            self._library = tokenizers.Tokenizer.from_str(self.json)
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(f"{checkpoint.place}: its tokenizer cannot be read: {error!s:.200}") from None
        self.markers = {id: each["content"] for id, each in self.added.items() if each["special"]}
        self.added_by_text = {each["content"]: id for id, each in self.added.items() if each["content"]}
        decoder = str(description.get("decoder"))
        self._is_byte_level = "ByteLevel" in decoder
        self.adds_a_space = "Strip" in decoder or "Metaspace" in decoder

    @once
    def _literal(self) -> Any:
        """A copy of the library's tokenizer that reads a marker as text."""
        twin = type(self._library).from_str(self.json)
        twin.encode_special_tokens = True
        return twin

    def _encoded(self, text: str, opens: bool, limit: int) -> Any:
        if len(text) < _LONG:
            return self._library.encode(text, add_special_tokens=opens)
        if len(text) > 2 * limit:
            self._require_at_most(limit, text)
        return self._library.encode_batch([text], add_special_tokens=opens)[0]  # only a batch frees the GIL

    def _require_at_most(self, limit: int, text: str) -> None:
        """Counts its tokens in pieces, which refuses a huge text in little time and memory."""
        count = 0
        for start in range(0, len(text), _LONG):
            count += len(self._library.encode_batch([text[start : start + _LONG]])[0]) - _TOKENS_AT_A_CUT
            if count > limit:
                raise ContextError(limit, "the text has more")

    def encode(self, text: str, limit: int = 1 << 60, opens: bool = True) -> list[int]:
        """Encodes a text with no template. A marker that the text spells out is taken as one.

        If it `opens` a prompt, it gets the tokens that the tokenizer adds.
        """
        return list(self._encoded(require_text("the text", text), opens, limit).ids)

    def starts_in(self, text: str) -> list[int]:
        """The character at which each of `encode`'s tokens starts."""
        spans = pairwise([(0, 0), *self._encoded(text, True, 1 << 60).offsets])
        return [
            min(start, earlier_end) for (_, earlier_end), (start, _) in spans
        ]  # a span may lack its space

    def decode(self, tokens: Iterable[int]) -> str:
        """With any markers spelled out."""
        return str(self._library.decode(list(tokens), skip_special_tokens=False))

    def encode_rendered(self, text: str, hidden: str, limit: int) -> list[int]:
        """Encodes a rendered chat.

        A marker counts only where `hidden`, in which users' signs are hidden, spells it too.
        """
        encoded = self._encoded(text, False, limit)
        ids = encoded.ids
        spans = encoded.offsets

        def is_the_templates(at: int) -> bool:
            start, end = spans[at]
            return bool(hidden[start:end].strip() == self.markers[ids[at]].strip())

        real_markers = [at for at, id in enumerate(ids) if id in self.markers and is_the_templates(at)]
        tokens = list[int]()
        for before, after in pairwise([-1, *real_markers, len(ids)]):
            between = ids[before + 1 : after]
            if any(id in self.markers for id in between):
                start = spans[before][1] if before >= 0 else 0
                end = spans[after][0] if after < len(ids) else None
                between = self._spelled(text[start:end])
            tokens += between + ids[after : after + 1]
        return tokens

    def _spelled(self, text: str) -> list[int]:
        """Encodes a text without any marker, even if the vocabulary would make one from its letters."""
        encoded = self._literal.encode(text, add_special_tokens=False)
        tokens = list[int]()
        for id, (start, end) in zip(encoded.ids, encoded.offsets, strict=True):
            if id in self.markers and self.markers[id] != self.by_role.get("unk_token") and end - start > 1:
                tokens += self._spelled(text[start]) + self._spelled(text[start + 1 : end])
            else:
                tokens.append(id)
        return tokens

    def opening_tokens(self) -> list[int]:
        """Those that `encode` puts before any text."""
        encoded = self._library.encode("a")
        return list(encoded.ids[: [*encoded.special_tokens_mask, 0].index(0)])

    def bytes_of(self, token: int) -> bytes:
        """A token's bytes, which may be part of a character. An id that no token has gives none."""
        piece: str = self._library.id_to_token(token) or ""
        if token in (self.added if self._is_byte_level else self.markers):
            return piece.encode()
        if self._is_byte_level:
            return b"".join(_BYTE_OF.get(character) or character.encode() for character in piece)
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace(SPACE, " ").encode()
