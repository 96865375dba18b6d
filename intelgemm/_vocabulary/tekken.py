"""Mistral's tekken.json, as a tokenizer.json."""

import base64
from pathlib import Path

from intelgemm._base import checks
from intelgemm._base.checks import Json
from intelgemm._files.places import read_json
from intelgemm._vocabulary import splitters
from intelgemm._vocabulary.gguf import AddedType, Vocabulary, merges_into

FILE = "tekken.json"
TOKENS_BY_ROLE = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_MAX_SPECIAL_TOKENS = 1 << 20
# Those of the first files, which do not list them.
_FIRST_SPECIAL_TOKENS = """<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS]
[/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT]
[/SYSTEM_PROMPT] [TOOL_CONTENT]""".split()


def _special_tokens(contents: Json) -> list[str]:
    """They come first. Those that have no name yet only keep their places."""
    count = contents["config"]["default_num_special_tokens"]
    count = checks.integer("default_num_special_tokens", count, 0, _MAX_SPECIAL_TOKENS)
    named = {token["rank"]: token["token_str"] for token in contents.get("special_tokens") or ()}
    named = named or dict(enumerate(_FIRST_SPECIAL_TOKENS))
    return [named.get(rank, f"<SPECIAL_{rank}>") for rank in range(count)]


def tokenizer(path: Path) -> Json:
    contents = read_json(path)
    config = contents["config"]
    special = _special_tokens(contents)
    by_rank = {token["rank"]: token["token_bytes"] for token in contents["vocab"]}
    count = min(config["default_vocab_size"] - len(special), len(by_rank))  # the file lists more than it uses
    pieces = [splitters.spelled(base64.b64decode(by_rank[rank])) for rank in range(count)]
    keys = {
        "model": "gpt2",
        "pre": "tekken",
        "tokens": special + pieces,
        "token_type": [int(AddedType.CONTROL)] * len(special),
        "merges": list(map(" ".join, merges_into(pieces))),
        "bos_token_id": special.index(TOKENS_BY_ROLE["bos_token"]),
    }
    return Vocabulary(keys).tokenizer() | {"pre_tokenizer": splitters.pre_tokenizer([config["pattern"]])}
