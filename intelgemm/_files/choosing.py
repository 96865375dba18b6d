"""Which of a folder's or a repository's files is the model."""

import re
from difflib import SequenceMatcher
from pathlib import PurePosixPath

from intelgemm._files import gguf_header, lora
from intelgemm._files.gguf_header import split_files
from intelgemm._files.places import Place

_DEPTH = 3  # publishers give each type that comes in parts a folder
_USUAL_FILES = ("model.safetensors", "model.safetensors.index.json")
# What publishers put beside a model: image encoders, draft heads and importance matrices.
_HELPER_PREFIX = re.compile(r"(mtp|dflash|dspark|eagle3|imatrix)([-_.]|$)", re.IGNORECASE)
_HELPER_ANYWHERE = re.compile(r"mmproj|\bdraft\b|^(?!.*Q\d).*imatrix\.gguf$", re.IGNORECASE)
_PREDICTION_PREFIX = re.compile(r"mtp([-_.]|$)", re.IGNORECASE)
_HELPER_KINDS = (
    "gemma4-assistant",
    "adapter",
    "imatrix",
    "mmproj",
    "clip",
    "clip-vision",
    "dflash",
    "eagle3",
    "controlvector",
)


def _is_named_as_a_helper(name: str) -> bool:
    return bool(_HELPER_ANYWHERE.search(name)) or any(map(_HELPER_PREFIX.match, PurePosixPath(name).parts))


def _says_it_is_a_helper(place: Place, name: str) -> bool:
    """Whether its metadata says that it is no model. Only a file that needs no download is asked."""
    path = place.at_hand(name)
    if path is None:
        return False
    try:
        metadata, _ = gguf_header.read_header(path)
    except ValueError:
        return False  # raised again if it is chosen
    return any(metadata.get(f"general.{key}") in _HELPER_KINDS for key in ("type", "architecture"))


def _first_parts(place: Place, depth: int = _DEPTH) -> list[str]:
    """Its GGUF files that are not hidden. The first part of a split one stands for all."""
    shown = (name for name in place.names(depth) if "/." not in f"/{name}")
    return sorted({split_files(name)[0] for name in shown if name.endswith(".gguf")})


def _models_among(place: Place, names: list[str]) -> list[str]:
    models = [name for name in names if not _is_named_as_a_helper(name)]
    if len(models) == 1:  # opening it shows what it is
        return models
    return [name for name in models if not _says_it_is_a_helper(place, name)]


def _with_type(names: list[str], kind: str) -> list[str]:
    pattern = re.compile(rf"(^|[-._/]){re.escape(kind)}([-./]|$)", re.IGNORECASE)
    return list(filter(pattern.search, names))


def gguf_of_type(place: Place, kind: str) -> str:
    listed = _first_parts(place)
    found = _models_among(place, _with_type(listed, kind))
    if len(found) != 1:
        has = ", ".join(listed) or "none"
        raise ValueError(f"{place} must have one GGUF file of a model for {kind}, and has {has}")
    return found[0]


def only_gguf(place: Place) -> str | None:
    """The only model, or else the only one in Q8_0. None if there is no GGUF file."""
    listed = _first_parts(place)
    if not listed:
        return None
    models = _models_among(place, listed)
    if not models:
        raise ValueError(f"{place} has only files that go with a model, and no model: {', '.join(listed)}")
    candidates = _with_type(models, "Q8_0") or models
    if len(candidates) > 1:
        raise ValueError(
            f"{place} has several GGUF files ({', '.join(candidates)}); name one, or add :Q4_K_M"
        )
    return candidates[0]


def prediction_files(place: Place, model: str) -> list[str]:
    """The files that are named as prediction layers. Those most like the model's name come first."""

    def likeness(name: str) -> float:
        return SequenceMatcher(
            None, PurePosixPath(name).name.lower(), PurePosixPath(model).name.lower()
        ).ratio()

    listed = _first_parts(place, depth=2)
    found = [name for name in listed if any(map(_PREDICTION_PREFIX.match, PurePosixPath(name).parts))]
    return sorted(found, key=likeness, reverse=True)


def safetensors_files(place: Place) -> list[str]:
    """One index, or the shards themselves. An adapter is no model."""
    for usual in _USUAL_FILES:
        if place.fetch(usual):
            return [usual]
    listed = [name for name in place.names() if name != lora.WEIGHTS_FILE]
    indexes = [name for name in listed if name.endswith(".safetensors.index.json")]
    return indexes or [name for name in listed if name.endswith(".safetensors")]


def why_no_model(place: Place) -> Exception:
    listed = place.names()
    if lora.SETTINGS_FILE in listed or lora.WEIGHTS_FILE in listed:
        return ValueError(f"{place} has only an adapter; put its files beside those of its base model")
    if place.is_listed_in_part:
        return FileNotFoundError(f"the weights of {place} have not been downloaded, and the Hub is offline")
    pickles = [name for name in listed if name.endswith((".bin", ".pt", ".pth"))]
    if pickles:
        return ValueError(f"{place} has only pickles such as {pickles[0]}, never loaded: use safetensors")
    return FileNotFoundError(f"{place} has no .safetensors or .gguf file")
