"""A tokenizer.json for a folder that has only older files. They hold what a GGUF file's vocabulary does."""

import base64
from pathlib import Path
from typing import Any

from intelgemm._base.checks import Json, importing
from intelgemm._files.gguf_vocabulary import Vocabulary
from intelgemm._files.places import Folder, read_json
from intelgemm._files.splitters import LETTERS

# Only a tokenizer's class says how it cuts text up.
_SPLITTERS = {"GPT2Tokenizer": "gpt-2", "Qwen2Tokenizer": "qwen2", "TikTokenTokenizer": "kimi-k2"}


def _sentencepiece(path: Path) -> Json:
    with importing("text", path.name):
        from sentencepiece.sentencepiece_model_pb2 import ModelProto
    model: Any = ModelProto.FromString(path.read_bytes())
    rules = model.normalizer_spec
    if model.trainer_spec.model_type != model.trainer_spec.BPE or rules.precompiled_charsmap:
        raise ValueError(f"{path.name} is not plain byte-pair encoding")
    fields = {"tokens": "piece", "scores": "score", "token_type": "type"}
    own = {ours: [getattr(piece, theirs) for piece in model.pieces] for ours, theirs in fields.items()}
    own |= {"bos_token_id": model.trainer_spec.bos_id, "unknown_token_id": model.trainer_spec.unk_id}
    return own | {"model": "llama", "add_space_prefix": rules.add_dummy_prefix}


def _tiktoken(path: Path) -> Json:
    """Two neighbours merge if they make a token, the earliest first."""
    lines = map(str.split, path.read_text().splitlines())
    ranks = {int(rank): base64.b64decode(text) for text, rank in lines}
    tokens = ["".join(LETTERS[byte] for byte in ranks[rank]) for rank in range(len(ranks))]
    return {"tokens": tokens, "scores": [-float(rank) for rank in range(len(ranks))]}


def _merges(vocabulary: Path, merges: Path) -> Json:
    spellings = {index: token for token, index in read_json(vocabulary).items()}
    lines = merges.read_text(encoding="utf-8-sig").split("\n")
    tokens = [spellings[index] for index in range(len(spellings))]
    return {"tokens": tokens, "merges": [line for line in lines if line and not line.startswith("#version")]}


def from_older_files(place: Folder, config: Json) -> Json:
    """Nothing if it has none. `config` is its tokenizer_config.json."""
    if path := place.fetch("tokenizer.model"):
        own = _sentencepiece(path)
        own["add_space_prefix"] &= config.get("add_prefix_space") is not False
    elif path := place.fetch("tiktoken.model"):
        own = _tiktoken(path)
    elif (path := place.fetch("vocab.json")) and (merges := place.fetch("merges.txt")):
        own = _merges(path, merges)
    else:
        return {}
    if "model" not in own:
        kind = str(config.get("tokenizer_class", "GPT2Tokenizer")).removesuffix("Fast")
        if kind not in _SPLITTERS or config.get("add_prefix_space"):
            raise ValueError(f"it is not known how a {kind:.40} with {path.name} cuts text up")
        own |= {"model": "gpt2", "pre": _SPLITTERS[kind]}
    if config.get("bos_token") in own["tokens"]:
        own["bos_token_id"] = own["tokens"].index(config["bos_token"])
    own["add_bos_token"] = config.get("add_bos_token", own["model"] == "llama")
    return Vocabulary({f"tokenizer.ggml.{name}": value for name, value in own.items()}).tokenizer()
