"""A GGUF checkpoint, under transformers' names and in its order of rows where the architecture is known."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from intelgemm import _core
from intelgemm._base.checks import Json
from intelgemm._base.objects import once
from intelgemm._files import audit, gguf_header, gguf_tensors
from intelgemm._files.checkpoint import Checkpoint
from intelgemm._files.gguf_layout import GgufLayout
from intelgemm._files.gguf_settings import Translation, same_in_all_layers
from intelgemm._files.open_files import Stamp
from intelgemm._files.places import MissingPartError, Place
from intelgemm._files.stored import Stored
from intelgemm._files.tensors import ALL, Tensor
from intelgemm._files.weight import Source, Weight
from intelgemm._layers.dtypes import Array

# No kernel takes the weights of these types, so they are rounded again.
WIDENED_TYPES = [name for name, kind in _core.BLOCK_TYPES.items() if not kind.format]
_TRAITS = {name: _core.FORMATS[kind.format] for name, kind in _core.BLOCK_TYPES.items() if kind.format}
_QUERIES_OR_KEYS = re.compile(r"\.attn_(?P<matrix>[qk])\.(weight|bias)$")


def _read_part(place: Place, name: str, file: str) -> tuple[Json, dict[str, Tensor]]:
    path = place.fetch(name)
    if path is None:
        raise MissingPartError(f"{place} lacks {name}, which belongs with {file}")
    return gguf_header.read_header(path)


def _preview_part(place: Place, name: str) -> tuple[Json, dict[str, Tensor]]:
    """Its header, with no download of the rest. Reading one of its tensors raises OSError."""
    with place.streaming(name) as (stream, size):
        stamp = Stamp(inode=0, size=size, modified_ns=0)
        return gguf_header.read_header_from(stream, Path(str(place), name), stamp)


def _read_headers(place: Place, file: str, is_preview: bool) -> tuple[Json, dict[str, Tensor]]:
    """The metadata and the tensors of a file, or of all the parts of a split one."""
    parts = gguf_header.split_files(file)
    metadata: Json = {}
    tensors: dict[str, Tensor] = {}
    for name in parts:
        part_metadata, part_tensors = (
            _preview_part(place, name) if is_preview else _read_part(place, name, file)
        )
        metadata = part_metadata | metadata
        tensors |= part_tensors

    count = metadata.get("split.count")
    is_whole = count == len(parts) and metadata.get("split.tensors.count", len(tensors)) == len(tensors)
    if type(count) is int and count > 1 and not is_whole:
        names = f"NAME-00001-of-{count:05}.gguf and so on"
        advice = f"Keep them as {names}, or join them with llama-gguf-split --merge"
        raise ValueError(f"{place}: {file} is one part of a model that is split into {count}. {advice}")
    return metadata, tensors


def _stored_matrix(matrix: Tensor, heads: int) -> Stored:
    """`heads` is the number whose rows are interleaved, or 0."""
    oc, ic = matrix.shape
    traits = _TRAITS.get(matrix.dtype)
    return Stored(
        layout="blocks" if matrix.dtype in _core.BLOCK_TYPES else "rows",
        values=matrix,
        oc=oc,
        ic=ic,
        traits=traits,
        head_size=oc // heads if heads else 0,
        group_size=_core.BLOCK_TYPES[matrix.dtype].group_size if traits else None,
    )


def translate(metadata: Json, layout: GgufLayout, tensors: dict[str, Tensor]) -> tuple[Json, Json]:
    """The model's config, and the keys of the metadata that it has no place for."""
    prefix = f"{layout.architecture}."
    keys = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    translation = Translation(keys, layout.model_type, tensors)
    translation.move_usual_keys()
    if layout.has_usual_rope_keys:
        translation.move_rope_scaling()
    try:
        translation.skip_prediction_layers()
        if layout.translate:
            layout.translate(translation)
    except (KeyError, TypeError, ValueError, ArithmeticError) as error:
        problem = f"a setting of {layout.architecture} is missing or wrong: {error!s:.100}"
        raise ValueError(f"{tensors['model.embed_tokens.weight'].path}: {problem}") from None

    config = translation.config
    class_name = config["model_type"].title().replace("_", "")
    config["architectures"] = [f"{class_name}ForCausalLM"]
    for name in ("bos_token_id", "eos_token_id"):
        config[name] = metadata.get(f"tokenizer.ggml.{name}")
    return config, {prefix + key: value for key, value in translation.unknown_keys().items()}


class Gguf(Checkpoint):
    is_from_gguf = True

    def __init__(
        self,
        place: Place,
        file: str,
        layout_of: Callable[[str], GgufLayout | None],
        shows_prediction_layers: bool = False,
        is_preview: bool = False,
    ) -> None:
        """`layout_of` takes the file's architecture. A preview downloads only headers, and has no weights."""
        super().__init__(place)
        self.file = file
        self._layout_of = layout_of
        self.metadata, self._stored = _read_headers(place, file, is_preview)
        self._architecture = str(self.metadata.get("general.architecture"))
        self._layout = layout_of(self._architecture)
        skipped = range(0) if shows_prediction_layers else self.prediction_layers
        self._tensors = gguf_tensors.named_tensors(self._stored, self._layout, skipped)
        self._latent_keys = gguf_tensors.take_latent_keys(self._tensors)
        self._has_warned_of_widening = False

    def _key(self, name: str) -> Any:
        return self.metadata.get(f"{self._architecture}.{name}")

    @property
    def prediction_layers(self) -> range:
        """The last layers, which guess tokens further ahead. An assistant's are ordinary layers to it."""
        count = self._key("block_count")
        extra = self._key("nextn_predict_layers")
        has_both_kinds = type(count) is int and type(extra) is int and extra != count
        return range(count - extra, count) if has_both_kinds else range(0)

    @property
    def has_only_prediction_layers(self) -> bool:
        return bool(self.prediction_layers) and not any(name.startswith("blk.0.") for name in self._stored)

    def with_prediction_layers(self) -> "Gguf":
        return Gguf(self.place, self.file, self._layout_of, shows_prediction_layers=True)

    def guesses_for(self, model: "Gguf") -> bool:
        """Whether this file is a prediction layer or an assistant for models like that one."""
        reads = self._key("embedding_length_out") or self._key("embedding_length")
        is_related = self._architecture.removesuffix("-assistant") == model._architecture
        return (
            is_related and bool(self._key("nextn_predict_layers")) and reads == model._key("embedding_length")
        )

    @once
    def _translated(self) -> tuple[Json, Json]:
        embedding, head = (f"{self.canonical(module)}.weight" for module in ("token_embd", "output"))
        tying = {"tie_word_embeddings": embedding in self._tensors and head not in self._tensors}
        if self._layout is None or embedding not in self._tensors:
            return tying, {"model_type": self._architecture}
        config, unknown = translate(self.metadata, self._layout, self._tensors)
        return tying | config, unknown

    @property
    def config(self) -> Json:
        """Keys that are not understood stand in it as they are, so that the decoder refuses them by name."""
        config, unknown = self._translated
        return config | unknown

    def config_for_transformers(self) -> Json:
        """Raises if the file is a model that transformers could not run from this config and the tensors."""
        if self._layout and self._layout.is_convertible and not self.prediction_layers:
            config, unknown = self._translated
            if not unknown and "rope_freqs.weight" not in self._tensors:
                return config
        if self._key("block_count") is not None and "token_embd.weight" in self._stored:
            problem = "config.json has no place for all that this GGUF file says"
            advice = "intelgemm loads the GGUF file as it is"
            raise ValueError(f"{self.place}: {problem}, so the result would be incomplete. {advice}")
        return {"tie_word_embeddings": self.may_tie_its_head()}  # it is just some tensors

    def may_tie_its_head(self) -> bool:
        return "token_embd.weight" in self._stored and "output.weight" not in self._stored

    @property
    def is_low_bit(self) -> bool:
        low = {*WIDENED_TYPES, *(name for name, traits in _TRAITS.items() if traits.bits < 8)}
        return any(tensor.dtype in low for tensor in self._tensors.values())

    def canonical(self, module: str) -> str:
        return self._layout.module_name(module) if self._layout else module

    def tensor(self, name: str) -> Tensor:
        return self._tensors[name]

    def _is_matrix(self, name: str) -> bool:
        module = name.removesuffix(".weight")
        return module != name and (len(self._tensors[name].shape) == 2 or module in self._latent_keys)

    def matrices(self) -> list[str]:
        return [name.removesuffix(".weight") for name in self._tensors if self._is_matrix(name)]

    def others(self) -> list[str]:
        in_settings = self._layout.tensors_in_settings if self._layout else ()
        return [name for name in self._tensors if not self._is_matrix(name) and name not in in_settings]

    def read(self, name: str) -> Array | None:
        tensor = self._tensors.get(name)
        if tensor is None:
            return None
        self._require_readable(tensor)
        values = self._values(tensor)
        if self._layout and self._layout.norms_plus_one and re.search(self._layout.norms_plus_one, name):
            with _core.DefaultFloatMode():
                return values.astype(np.float32) - np.float32(1)
        return values

    def weight(self, module: str) -> Weight:
        tensor = self._tensors[f"{module}.weight"]
        self._require_readable(tensor)
        if module in self._latent_keys:
            return self._latent_weight(self._latent_keys[module], values=tensor)

        stored = _stored_matrix(tensor, self._interleaved_heads(tensor))
        format = f"GGUF {tensor.dtype}"
        if stored.layout == "rows" and not stored.head_size:  # its floats need no decoding
            return Weight(tensor, stored.oc, stored.ic, format, tensor.read, source=Source(stored))
        return Weight.of(stored, format)

    def _values(self, tensor: Tensor) -> Array:
        """All of a tensor of any shape, in transformers' order. Blocks become float32."""
        heads = self._interleaved_heads(tensor)
        if tensor.dtype in _core.BLOCK_TYPES:
            matrix = replace(tensor, shape=(prod(tensor.shape[:-1]), tensor.shape[-1]))
            values = _stored_matrix(matrix, heads=0).floats(ALL).reshape(tensor.shape)
        else:
            values = tensor.read()
        if not heads:
            return values
        return values.reshape(heads, -1, 2, *tensor.shape[1:]).swapaxes(1, 2).reshape(tensor.shape)

    def _latent_weight(self, keys: Tensor, values: Tensor) -> Weight:
        """`kv_b_proj`, which has each head's rows for keys and then its rows for values."""
        self._require_readable(keys)
        heads, value_size, rank = values.shape
        oc = heads * (keys.shape[2] + value_size)

        @cache
        def joined() -> Array:
            halves = [self._values(keys).swapaxes(1, 2), self._values(values)]
            return np.concatenate(halves, axis=1, dtype=np.float32).reshape(oc, rank)

        return Weight(values, oc, rank, f"GGUF {values.dtype}", lambda rows: joined()[rows])

    def _interleaved_heads(self, tensor: Tensor) -> int:
        """How many heads have their rows interleaved in this tensor, or 0."""
        found = _QUERIES_OR_KEYS.search(tensor.name)
        if not (found and self._layout and self._layout.interleaves_heads):
            return 0
        heads = self._key("attention.head_count")
        if found["matrix"] == "k":
            heads = self._key("attention.head_count_kv") or heads
        heads = same_in_all_layers(heads)
        if type(heads) is not int or heads < 1 or tensor.shape[0] % (2 * heads):
            key = f"{self._architecture}.attention.head_count"
            raise tensor.error(f"needs a {key} that fits its {tensor.shape[0]} rows, got {heads!r}")
        return heads

    def _require_readable(self, tensor: Tensor) -> None:
        tensor.require_readable()
        if tensor.dtype not in WIDENED_TYPES:
            return
        if _core.BLOCK_TYPES[tensor.dtype].grid_size and not find_spec("gguf"):
            raise tensor.error(f"is {tensor.dtype}, which needs the gguf package: pip install gguf")
        if not self._has_warned_of_widening:
            self._warn_of_widening()
            self._has_warned_of_widening = True

    def _warn_of_widening(self) -> None:
        widened = [tensor for tensor in self._stored.values() if tensor.dtype in WIDENED_TYPES]
        before = sum(tensor.nbytes for tensor in widened) / 1e6
        after = sum(prod(tensor.shape) for tensor in widened) / 1e6
        kinds = ", ".join(sorted({tensor.dtype for tensor in widened}))
        change = f"no kernel takes {kinds}, so {len(widened)} of its tensors are widened to 8 bits"
        audit.warn(self.place, f"{change}, and take {after:.1f} MB of memory in place of {before:.1f} MB")
