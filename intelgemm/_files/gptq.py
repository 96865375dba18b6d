"""GPTQ and AWQ. Both store a matrix as [ic, oc], packed into int32, with a zero point for each group."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from intelgemm import _core
from intelgemm._files.tensors import FLOATS, Tensor
from intelgemm._files.weight import Grouped, Weight
from intelgemm._layers.dtypes import Array
from intelgemm._layers.groups import Groups
from intelgemm._planning.precision import integers_of

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # of a word, for each of its channels


def fields_of(words: Array, bits: int) -> Array:
    """The unsigned values of 4 or 8 bits along the last axis, from the lowest bits of each word."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return data
    pairs = data.astype(np.uint16)
    return ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)


def groups_of(
    main: Tensor, bits: int, size: int, integers: Array, scales: Array, offsets: Array | None, group_of: Array
) -> Groups:
    """`group_of` has each column's group. Where those are scattered, the columns are sorted."""
    ic, order = integers.shape[1], None
    if not np.array_equal(group_of, plain := np.arange(ic) // size):
        if not np.array_equal(group_of[order := np.argsort(group_of, kind="stable")], plain):
            raise main.error(f"has a g_idx that does not put {size} columns in each group")
        integers = integers[:, order]
    return Groups(integers_of(bits).name, None if size >= ic else size, integers, scales, offsets, order)


def _layout(main: Tensor, settings: dict[str, Any]) -> str:
    method = settings.get("quant_method")
    if method == "auto-round":
        packing = str(settings.get("packing_format"))
        method = {"auto_round:auto_gptq": "gptq", "auto_round:auto_awq": "awq"}.get(packing)
    if method == "awq":
        layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
    elif method == "gptq":
        layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    else:
        raise main.error(f"may be GPTQ or AWQ: config.json's quant_method must say which, not {method!r:.40}")
    layout = "marlin" if settings.get("is_marlin_format") else layout
    if layout not in (("gemm",) if method == "awq" else ("gptq", "gptq_v2")):
        raise main.error(f"is in the {method.upper()} layout {layout!r:.40}, which intelgemm does not read")
    return layout


def _zero_points(stored: Tensor, layout: str, bits: int, settings: dict[str, Any]) -> Array:
    """Version 1 stores one less, and writers disagree on what that makes of zero."""
    words = stored.read().view(np.uint32)
    if layout != "gptq":
        return fields_of(words, bits)
    if (fields_of(words, bits) == (1 << bits) - 1).any() and "gptqmodel" not in str(settings.get("meta")):
        raise stored.error("has a zero point that GPTQ version 1 leaves ambiguous; save it as gptq_v2")
    return fields_of(words + np.uint32(0x11111111 if bits == 4 else 0x01010101), bits)


def decode(main: Tensor, parts: Callable[[str], Tensor | None], settings: dict[str, Any]) -> Weight:
    layout, scales, zeros, order = _layout(main, settings), parts("scales"), parts("qzeros"), parts("g_idx")
    if not (scales and zeros and len(scales.shape) == len(zeros.shape) == 2 and 0 not in scales.shape):
        raise main.error("lacks its scales or qzeros, as matrices")
    if (main.dtype, zeros.dtype) != ("I32", "I32") or scales.dtype not in FLOATS:
        raise main.error("must be I32, as its qzeros must, and have scales that are floats")
    (count, oc), is_awq = scales.shape, layout == "gemm"
    # From the tensors, since settings may differ from module to module.
    bits = 32 * zeros.shape[1] // oc
    if bits not in ((4,) if is_awq else (4, 8)) or zeros.shape != (count, oc * bits / 32):
        raise main.error(f"is {bits}-bit, and intelgemm reads AWQ of 4 bits and GPTQ of 4 and 8")
    ic = main.shape[0] * (1 if is_awq else 32 // bits)
    if main.shape[1] != (oc // 8 if is_awq else oc):
        raise main.error(f"has shape {list(main.shape)}, which does not fit scales of {list(scales.shape)}")
    weight = Weight(main, oc, ic, "", main.read)  # checks the sizes before they size anything
    if order and (order.dtype[0] != "I" or order.shape != (ic,)):
        raise order.error(f"must give a group for each of {ic} columns")
    group_of = order.read() if order else None
    size: Any = settings.get("group_size") if group_of is None else int((group_of == 0).sum())
    size = ic if count == 1 else size
    if type(size) is not int or size < 1 or -(-ic // size) != count:
        raise main.error(f"has {count} groups for {ic} columns, so its group_size cannot be {size!r:.20}")

    def in_order(values: Array) -> Array:
        if is_awq:
            values = values.reshape(len(values), -1, 8)[..., _AWQ_NIBBLES].reshape(len(values), oc)
        return values.T

    @cache
    def whole() -> Groups:
        centre = 1 << bits - 1
        codes = in_order(fields_of(main.read(), bits)) if is_awq else fields_of(main.read().T, bits)
        shifts = centre - in_order(_zero_points(zeros, layout, bits, settings)).astype(np.float32)
        with _core.DefaultFloatMode(), np.errstate(all="ignore"):
            grid = scales.read().astype(np.float32).T
            offsets = shifts * grid if shifts.any() else None
        columns = np.arange(ic) // size if group_of is None else group_of
        return groups_of(main, bits, size, (codes - np.uint8(centre)).view(np.int8), grid, offsets, columns)

    def some(rows: slice) -> Groups:
        own = whole()
        offsets = None if own.offsets is None else own.offsets[rows]
        return replace(own, integers=own.integers[rows], scales=own.scales[rows], offsets=offsets)

    by = "channel" if count == 1 else f"group of {size}"
    grouped = Grouped(integers_of(bits), None if count == 1 else size, some)
    words = f"{'AWQ' if is_awq else 'GPTQ'} int{bits}, a scale for each {by}"
    return replace(weight, format=words, floats=lambda rows: some(rows).to_float(), grouped=grouped)
