"""A tokenizer.json for a folder that has only older files. They are read into the keys that GGUF has."""

import base64
from pathlib import Path
from typing import Any

from intelgemm._base.checks import Json, importing
from intelgemm._files.places import Place, read_json
from intelgemm._vocabulary import tekken
from intelgemm._vocabulary.gguf import Vocabulary
from intelgemm._vocabulary.splitters import spelled

# Only a tokenizer's class says how it cuts text up.
_SPLITTERS = {"GPT2Tokenizer": "gpt-2", "Qwen2Tokenizer": "qwen2", "TikTokenTokenizer": "kimi-k2"}


def _sentencepiece(path: Path, config: Json) -> Json:
    with importing("text", path.name):
        from sentencepiece.sentencepiece_model_pb2 import ModelProto
    model: Any = ModelProto.FromString(path.read_bytes())
    normalizer = model.normalizer_spec
    if model.trainer_spec.model_type != model.trainer_spec.BPE or normalizer.precompiled_charsmap:
        raise ValueError(f"{path.name} is not plain byte-pair encoding")
    return {
        "model": "llama",
        "tokens": [piece.piece for piece in model.pieces],
        "scores": [piece.score for piece in model.pieces],
        "token_type": [piece.type for piece in model.pieces],
        "bos_token_id": model.trainer_spec.bos_id,
        "unknown_token_id": model.trainer_spec.unk_id,
        "add_space_prefix": normalizer.add_dummy_prefix and config.get("add_prefix_space") is not False,
    }


def _byte_level(path: Path, config: Json) -> Json:
    kind = str(config.get("tokenizer_class", "GPT2Tokenizer")).removesuffix("Fast")
    if kind not in _SPLITTERS or config.get("add_prefix_space"):
        raise ValueError(f"it is not known how a {kind:.40} with {path.name} cuts text up")
    return {"model": "gpt2", "pre": _SPLITTERS[kind]}


def _tiktoken(path: Path) -> Json:
    """Two neighbours merge if they make a token, the earliest first."""
    lines = map(str.split, path.read_text().splitlines())
    ranks = {int(rank): base64.b64decode(text) for text, rank in lines}
    tokens = [spelled(ranks[rank]) for rank in range(len(ranks))]
    return {"tokens": tokens, "scores": [-float(rank) for rank in range(len(ranks))]}


def _merges(vocabulary: Path, merges: Path) -> Json:
    spellings = {index: token for token, index in read_json(vocabulary).items()}
    lines = merges.read_text(encoding="utf-8-sig").split("\n")
    tokens = [spellings[index] for index in range(len(spellings))]
    return {"tokens": tokens, "merges": [line for line in lines if line and not line.startswith("#version")]}


def _keys(place: Place, config: Json) -> Json:
    path = place.fetch("tokenizer.model")
    if path:
        return _sentencepiece(path, config)
    path = place.fetch("tiktoken.model")
    if path:
        return _tiktoken(path) | _byte_level(path, config)
    path = place.fetch("vocab.json")
    merges = place.fetch("merges.txt") if path else None
    return _merges(path, merges) | _byte_level(path, config) if path and merges else {}


def from_older_files(place: Place, config: Json) -> Json:
    """A tokenizer.json, or nothing if the place has no such files. `config` is its tokenizer_config.json."""
    keys = _keys(place, config)
    if not keys:
        path = place.fetch(tekken.FILE)
        return tekken.tokenizer(path) if path else {}
    if config.get("bos_token") in keys["tokens"]:
        keys["bos_token_id"] = keys["tokens"].index(config["bos_token"])
    keys["add_bos_token"] = config.get("add_bos_token", keys["model"] == "llama")
    return Vocabulary(keys).tokenizer()
