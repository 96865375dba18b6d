"""The JSON files that go with a model. Where a checkpoint holds their contents otherwise, they are made."""

from intelgemm._base.checks import Json
from intelgemm._files.checkpoint import Checkpoint
from intelgemm._files.gguf import Gguf
from intelgemm._files.places import Place, read_json
from intelgemm._vocabulary import tekken
from intelgemm._vocabulary.gguf import Vocabulary
from intelgemm._vocabulary.older_files import from_older_files

TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
GENERATION_CONFIG = "generation_config.json"
_FROM_GGUF = {
    TOKENIZER: Vocabulary.tokenizer,
    TOKENIZER_CONFIG: Vocabulary.tokenizer_config,
    GENERATION_CONFIG: Vocabulary.generation_config,
}


def side_file(checkpoint: Checkpoint, name: str) -> Json:
    """One file's object, or an empty one. What lies beside a GGUF file may belong to other models."""
    if isinstance(checkpoint, Gguf):
        return _from_gguf(checkpoint, name)
    if name == TOKENIZER:
        return _stored_tokenizer(checkpoint.place) or _older_tokenizer(checkpoint)
    return checkpoint.place.json(name)


def tokenizer_config(checkpoint: Checkpoint) -> Json:
    """The tokenizer's settings. Each token that they name is a string, where older files have an object."""
    config = side_file(checkpoint, "special_tokens_map.json") | side_file(checkpoint, TOKENIZER_CONFIG)
    if not config and not checkpoint.is_from_gguf and checkpoint.place.fetch(tekken.FILE):
        return dict(tekken.TOKENS_BY_ROLE)
    return {
        key: value.get("content", value) if type(value) is dict else value for key, value in config.items()
    }


def _from_gguf(checkpoint: Gguf, name: str) -> Json:
    if name not in _FROM_GGUF:
        return {}
    try:
        return _FROM_GGUF[name](Vocabulary.of_metadata(checkpoint.metadata))
    except ValueError as error:
        raise ValueError(f"{checkpoint.place}: {error}") from None


def _stored_tokenizer(place: Place) -> Json:
    """It is read anew each time, since it is large and its user changes it."""
    path = place.fetch(TOKENIZER)
    return read_json(path) if path else {}


def _older_tokenizer(checkpoint: Checkpoint) -> Json:
    try:
        return from_older_files(checkpoint.place, tokenizer_config(checkpoint))
    except (ImportError, OSError):
        raise
    except Exception as error:  # protobuf has errors of its own
        raise ValueError(f"{checkpoint.place} lacks {TOKENIZER}, and {error!s:.200}") from None
