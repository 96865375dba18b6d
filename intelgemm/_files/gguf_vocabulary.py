"""A GGUF file's vocabulary as the JSON files that go with a safetensors model."""

from typing import Any

from intelgemm._base.checks import Json
from intelgemm._files import splitters

_UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 2, 3, 4, 5  # types of token
# A file names one token that ends an answer. llama.cpp also ends at these.
_STOPS = """<|eot_id|> <|eom_id|> <|im_end|> <|end|> <|return|> <|call|> <|endoftext|> </s> <|end_of_text|>
<end_of_turn> <eos> <turn|> <|tool_response> <EOT> [EOT] [EOS] [e~[ <\uff5cend\u2581of\u2581sentence\uff5c>
""".split()
_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's
PLAIN = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)  # an added token


class Vocabulary:
    """Each method gives the contents of one file, or raises ValueError with the cause."""

    def __init__(self, metadata: dict[str, Any]) -> None:
        self._metadata = metadata

    def _get(self, name: str, default: Any = None) -> Any:
        return self._metadata.get(f"tokenizer.ggml.{name}", default)

    def _list(self, name: str, kind: type) -> list[Any]:
        values = self._get(name, [])
        if not isinstance(values, list) or not all(type(value) is kind for value in values):
            raise ValueError(f"tokenizer.ggml.{name} must be a list of {kind.__name__}")
        return values

    def _token(self, name: str) -> str | None:
        index, tokens = self._get(f"{name}_token_id"), self._list("tokens", str)
        return tokens[index] if type(index) is int and 0 <= index < len(tokens) else None

    def _stops(self) -> list[Any]:
        roles = "eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"
        stops = [stop for role in roles if (stop := self._get(f"{role}_token_id")) is not None]
        named = {token: index for index, token in enumerate(self._list("tokens", str)) if token in _STOPS}
        if "<|call|>" in named:  # there it ends one part of an answer
            named.pop("<|end|>", None)
        if "<eos>" in named or (self._get("model") == "gpt2" and self._token("eos") != "</s>"):  # HTML
            named.pop("</s>", None)
        return stops + [each for each in named.values() if each not in stops]

    def generation_config(self) -> Json:
        own = {key.partition("general.sampling.")[2]: value for key, value in self._metadata.items()}
        config = {_SAMPLING.get(name, name): value for name, value in own.items() if name}
        if config.get("temperature", bool(config.keys() & {"top_k", "top_p", "min_p"})):
            config = {"do_sample": True, "temperature": 0.8} | config  # llama.cpp's default
        if suppressed := self._list("suppress_tokens", int):
            config["suppress_tokens"] = suppressed
        return config | ({"eos_token_id": stops} if (stops := self._stops()) else {})

    def tokenizer_config(self) -> Json:
        named = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
        config = {f"{theirs}_token": self._token(ours) for theirs, ours in named.items()}
        config |= {"chat_template": self._metadata.get("tokenizer.chat_template")}
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        return {key: value for key, value in config.items() if value}

    def tokenizer(self) -> Json:
        tokens, kind = self._list("tokens", str), self._get("model")
        if not tokens or kind in (None, "none", "no_vocab"):
            return {}
        if kind not in ("gpt2", "llama", "gemma4"):
            raise ValueError(f"its tokenizer is of the kind {kind!r:.40}, not gpt2, llama or gemma4")
        ids = {token: index for index, token in enumerate(tokens)}
        parts = self._byte_pairs(ids) if kind == "gpt2" else self._sentence_pieces(ids)
        parts["model"] |= {"type": "BPE", "vocab": ids}
        parts["added_tokens"] = [
            PLAIN | {"id": index, "content": token, "special": role != _USER_DEFINED}
            for index, (token, role) in enumerate(zip(tokens, self._list("token_type", int), strict=False))
            if role in (_UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED)
        ]
        by_default = kind != "gpt2" or self._get("pre") in (*splitters.LIKE_LLAMA3, "tekken")
        # Gemma 4 always needs it, and its early files say otherwise.
        adds_bos = kind == "gemma4" or self._get("add_bos_token", by_default)
        if adds_bos and (bos := self._token("bos")):
            start, text = {"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
            parts["post_processor"] = {
                "type": "TemplateProcessing",
                "single": [start, text],
                "pair": [start, text, start, {"Sequence": {"id": "B", "type_id": 0}}],
                "special_tokens": {bos: {"id": bos, "ids": [ids[bos]], "tokens": [bos]}},
            }
        return {"version": "1.0"} | parts

    def _byte_pairs(self, ids: dict[str, int]) -> Json:
        if (pre := str(self._get("pre", "default"))) not in splitters.PATTERNS:
            known = ", ".join(splitters.PATTERNS)
            raise ValueError(f"its tokenizer.ggml.pre is {pre!r:.40}, and intelgemm reads {known}")
        parts = splitters.byte_pair_parts(pre)
        parts["model"]["merges"] = self._listed_merges()
        if self._get("scores") and not self._get("merges"):
            parts["model"]["merges"] = self._scored_merges(ids)
        return parts

    def _listed_merges(self) -> list[list[str]]:
        return [merge.split(" ", 1) for merge in self._list("merges", str)]

    def _scored_merges(self, ids: dict[str, int]) -> list[list[str]]:
        """SentencePiece merges the neighbours that make the piece with the highest score."""
        scores = self._list("scores", float)
        if len(scores) <= max(ids.values()):
            raise ValueError("tokenizer.ggml.scores must have a score for each token")
        pieces = sorted(ids, key=lambda piece: -scores[ids[piece]])
        halves = ([piece[:cut], piece[cut:]] for piece in pieces for cut in range(1, len(piece)))
        return [pair for pair in halves if pair[0] in ids and pair[1] in ids]

    def _sentence_pieces(self, ids: dict[str, int]) -> Json:
        is_scored = self._get("model") == "llama"
        merges = self._scored_merges(ids) if is_scored else self._listed_merges()
        prefixed = self._get("add_space_prefix", is_scored)

        def replace(old: str, new: str) -> Json:
            return {"type": "Replace", "pattern": {"String": old}, "content": new}

        reading = [{"type": "Prepend", "prepend": SPACE}] * bool(prefixed) + [replace(" ", SPACE)]
        writing = [replace(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
        writing += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * bool(prefixed)
        unknown = self._token("unknown")
        model = {"merges": merges, "byte_fallback": True, "fuse_unk": True, "unk_token": unknown}
        parts = {"model": model, "normalizer": {"type": "Sequence", "normalizers": reading}}
        return parts | {"decoder": {"type": "Sequence", "decoders": writing}}
