"""A GGUF file's vocabulary as the JSON files that go with a safetensors model."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, TypeVar

from intelgemm._base.checks import Json
from intelgemm._vocabulary import splitters

_Item = TypeVar("_Item")

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's
PLAIN_TOKEN = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
# A file names one token that ends an answer. llama.cpp also ends at these.
_STOPS = """<|eot_id|> <|eom_id|> <|im_end|> <|end|> <|return|> <|call|> <|endoftext|> </s> <|end_of_text|>
<end_of_turn> <eos> <turn|> <|tool_response> <EOT> [EOT] [EOS] [e~[ <\uff5cend\u2581of\u2581sentence\uff5c>
""".split()
_STOP_ROLES = "eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"
_SAMPLING_NAMES = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_DEFAULT_TEMPERATURE = 0.8  # llama.cpp's


class AddedType(IntEnum):
    """The types of token that are matched whole, before the text is cut up."""

    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5


def _under(metadata: Json, prefix: str) -> Json:
    return {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}


def _replacement(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _opening_with(token: str, token_id: int) -> Json:
    """The post-processor that puts a token before any text."""
    opening = {"SpecialToken": {"id": token, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [opening, first],
        "pair": [opening, first, opening, second],
        "special_tokens": {token: {"id": token, "ids": [token_id], "tokens": [token]}},
    }


def merges_into(pieces: list[str]) -> list[list[str]]:
    """Every pair of pieces that makes another, in the order of those."""
    known = set(pieces)
    halves = ([piece[:cut], piece[cut:]] for piece in pieces for cut in range(1, len(piece)))
    return [pair for pair in halves if pair[0] in known and pair[1] in known]


@dataclass(frozen=True)
class Vocabulary:
    """Each public method gives the contents of one file, or raises ValueError with the cause."""

    keys: Json  # those under `tokenizer.ggml`
    sampling: Json = field(default_factory=dict)  # those under `general.sampling`
    chat_template: Any = None

    @classmethod
    def of_metadata(cls, metadata: Json) -> "Vocabulary":
        return cls(
            keys=_under(metadata, "tokenizer.ggml."),
            sampling=_under(metadata, "general.sampling."),
            chat_template=metadata.get("tokenizer.chat_template"),
        )

    def _list(self, name: str, kind: type[_Item]) -> list[_Item]:
        values = self.keys.get(name, [])
        if not isinstance(values, list) or not all(type(value) is kind for value in values):
            raise ValueError(f"tokenizer.ggml.{name} must be a list of {kind.__name__}")
        return values

    def _token(self, role: str) -> str | None:
        tokens = self._list("tokens", str)
        index = self.keys.get(f"{role}_token_id")
        return tokens[index] if type(index) is int and 0 <= index < len(tokens) else None

    def _stops(self) -> list[Any]:
        by_role = [self.keys[f"{role}_token_id"] for role in _STOP_ROLES if f"{role}_token_id" in self.keys]
        by_name = {token: index for index, token in enumerate(self._list("tokens", str)) if token in _STOPS}
        if "<|call|>" in by_name:  # then `<|end|>` ends only one part of an answer
            by_name.pop("<|end|>", None)
        is_html = "<eos>" in by_name or (self.keys.get("model") == "gpt2" and self._token("eos") != "</s>")
        if is_html:
            by_name.pop("</s>", None)
        return by_role + [index for index in by_name.values() if index not in by_role]

    def generation_config(self) -> Json:
        config = {_SAMPLING_NAMES.get(name, name): value for name, value in self.sampling.items() if name}
        if "temperature" in config:
            draws = bool(config["temperature"])
        else:
            draws = bool(config.keys() & {"top_k", "top_p", "min_p"})
        if draws:
            config = {"do_sample": True, "temperature": _DEFAULT_TEMPERATURE} | config
        lists = {"suppress_tokens": self._list("suppress_tokens", int), "eos_token_id": self._stops()}
        return config | {name: tokens for name, tokens in lists.items() if tokens}

    def tokenizer_config(self) -> Json:
        config = {
            "bos_token": self._token("bos"),
            "eos_token": self._token("eos"),
            "unk_token": self._token("unknown"),
            "pad_token": self._token("padding"),
            "chat_template": self.chat_template,
            "tokenizer_class": "PreTrainedTokenizerFast",
        }
        return {key: value for key, value in config.items() if value}

    def tokenizer(self) -> Json:
        tokens = self._list("tokens", str)
        kind = self.keys.get("model")
        if not tokens or kind in (None, "none", "no_vocab"):
            return {}
        if kind not in ("gpt2", "llama", "gemma4"):
            raise ValueError(f"its tokenizer is of the kind {kind!r:.40}, not gpt2, llama or gemma4")
        ids = {token: index for index, token in enumerate(tokens)}
        parts = self._byte_pairs(ids) if kind == "gpt2" else self._sentence_pieces(ids)
        parts["model"] |= {"type": "BPE", "vocab": ids}
        parts["added_tokens"] = self._added_tokens(tokens)
        bos = self._token("bos")
        if bos and self._adds_bos():
            parts["post_processor"] = _opening_with(bos, ids[bos])
        return {"version": "1.0"} | parts

    def _added_tokens(self, tokens: list[str]) -> list[Json]:
        added_types = set(AddedType)
        types = self._list("token_type", int)
        return [
            PLAIN_TOKEN | {"id": index, "content": token, "special": kind != AddedType.USER_DEFINED}
            for index, (token, kind) in enumerate(zip(tokens, types, strict=False))
            if kind in added_types
        ]

    def _adds_bos(self) -> bool:
        kind = self.keys["model"]
        if kind == "gemma4":  # this kind always needs it, and its early files say otherwise
            return True
        by_default = kind != "gpt2" or self.keys.get("pre") in (*splitters.LIKE_LLAMA3, "tekken")
        return bool(self.keys.get("add_bos_token", by_default))

    def _byte_pairs(self, ids: dict[str, int]) -> Json:
        splitter = str(self.keys.get("pre", "default"))
        if splitter not in splitters.PATTERNS:
            known = ", ".join(splitters.PATTERNS)
            raise ValueError(f"its tokenizer.ggml.pre is {splitter!r:.40}, and intelgemm reads {known}")
        parts = splitters.byte_pair_parts(splitter)
        has_only_scores = self.keys.get("scores") and not self.keys.get("merges")
        parts["model"]["merges"] = self._scored_merges(ids) if has_only_scores else self._listed_merges()
        return parts

    def _listed_merges(self) -> list[list[str]]:
        return [merge.split(" ", 1) for merge in self._list("merges", str)]

    def _scored_merges(self, ids: dict[str, int]) -> list[list[str]]:
        """SentencePiece merges the neighbours that make the piece with the highest score."""
        scores = self._list("scores", float)
        if len(scores) <= max(ids.values()):
            raise ValueError("tokenizer.ggml.scores must have a score for each token")
        return merges_into(sorted(ids, key=lambda piece: -scores[ids[piece]]))

    def _sentence_pieces(self, ids: dict[str, int]) -> Json:
        is_scored = self.keys["model"] == "llama"
        normalizers = [_replacement(" ", SPACE)]
        decoders = [_replacement(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
        if self.keys.get("add_space_prefix", is_scored):
            normalizers.insert(0, {"type": "Prepend", "prepend": SPACE})
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        model = {
            "merges": self._scored_merges(ids) if is_scored else self._listed_merges(),
            "byte_fallback": True,
            "fuse_unk": True,
            "unk_token": self._token("unknown"),
        }
        return {
            "model": model,
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "decoder": {"type": "Sequence", "decoders": decoders},
        }
