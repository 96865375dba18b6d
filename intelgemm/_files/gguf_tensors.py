"""Undoes how llama.cpp's converter joins, stacks and squeezes tensors, without reading any."""

import re
from collections.abc import Container, Iterator
from dataclasses import replace
from itertools import pairwise

from intelgemm._files.gguf_layout import GgufLayout
from intelgemm._files.tensors import Tensor

Tensors = dict[str, Tensor]


def _with_qkv_apart(stored: Tensors) -> Tensors:
    """Splits each joined `attn_qkv`. The output matrix shows how many of its rows are queries."""
    apart = dict(stored)
    for name, joined in stored.items():
        layer, found, part = name.partition(".attn_qkv.")
        output = stored.get(f"{layer}.attn_output.weight")
        if not (found and output):
            continue
        rows = joined.shape[0]
        queries = output.shape[-1]
        if queries >= rows or (rows - queries) % 2:
            continue
        del apart[name]
        edges = [0, queries, (queries + rows) // 2, rows]
        for letter, (start, stop) in zip("qkv", pairwise(edges), strict=True):
            piece = f"{layer}.attn_{letter}.{part}"
            apart[piece] = replace(joined.rows(start, stop), name=piece)
    return apart


def _experts_in(module: str, stack: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Each expert's part of a stack, as the module `blk.0.ffn_up_exps.3`."""
    experts = stack.shape[0]
    if module.endswith("ffn_gate_up_exps") and stack.shape[1] % 2 == 0:
        halves = replace(stack, shape=(2 * experts, stack.shape[1] // 2, *stack.shape[2:]))
        for index in range(experts):
            yield f"{module.replace('gate_up', 'gate')}.{index}", halves.part(2 * index)
            yield f"{module.replace('gate_up', 'up')}.{index}", halves.part(2 * index + 1)
    else:
        for index in range(experts):
            yield f"{module}.{index}", stack.part(index)


def _unstacked(stored: Tensors) -> Tensors:
    tensors: Tensors = {}
    for name, tensor in stored.items():
        module, _, part = name.rpartition(".")
        dimensions = len(tensor.shape)
        if module.endswith("_exps") and (part, dimensions) in (("weight", 3), ("bias", 2)):
            tensors |= {f"{expert}.{part}": piece for expert, piece in _experts_in(module, tensor)}
        elif module.endswith("ffn_gate_inp_shexp") and dimensions == 1:  # a matrix of one row
            tensors[name] = replace(tensor, shape=(1, *tensor.shape))
        else:
            tensors[name] = tensor
    return tensors


def named_tensors(stored: Tensors, layout: GgufLayout | None, skipped_layers: Container[int]) -> Tensors:
    """The tensors with transformers' names and shapes. With no layout, they keep the file's."""
    if layout is None:
        return _unstacked(stored)
    if not layout.keeps_qkv_joined:
        stored = _with_qkv_apart(stored)
    tensors = {}
    for name, tensor in _unstacked(stored).items():
        layer = re.match(r"blk\.(\d{1,9})\.", name)
        if layer and int(layer[1]) in skipped_layers:
            continue
        if name.rpartition(".")[0].endswith("ssm_conv1d"):  # torch has an axis for a group's one channel
            tensor = replace(tensor, shape=(tensor.shape[0], 1, *tensor.shape[1:]))
        tensors[layout.tensor_name(name)] = tensor
    return tensors


def take_latent_keys(tensors: Tensors) -> Tensors:
    """Latent attention's `kv_b_proj` comes as two tensors: the heads' keys, transposed, and their values.

    This lists the values under that name, takes the keys out, and returns them by that module's name.
    """
    taken = {}
    for name in [name for name in tensors if name.endswith(".k_b_proj.weight")]:
        parent = name.removesuffix(".k_b_proj.weight")
        keys = tensors.pop(name)
        values = tensors.pop(f"{parent}.v_b_proj.weight", None)
        if f"{parent}.kv_b_proj.weight" in tensors:  # some files have it whole as well
            continue
        if not (values and len(values.shape) == 3 and keys.shape[:-1] == values.shape[::2]):
            raise keys.error("must be [heads, rank, size], beside an attn_v_b of [heads, size, rank]")
        tensors[f"{parent}.kv_b_proj.weight"] = values
        taken[f"{parent}.kv_b_proj"] = keys
    return taken
