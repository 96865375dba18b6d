"""GPTQ and AWQ. Both store a matrix as [ic, oc], packed into int32, with a zero point for each group."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from intelgemm import _core
from intelgemm._base.checks import Json
from intelgemm._base.objects import once
from intelgemm._files.tensors import FLOATS, Tensor
from intelgemm._files.weight import StoredGroups, Weight, require_supported_size
from intelgemm._layers.dtypes import Array
from intelgemm._layers.groups import Groups
from intelgemm._planning.precision import integers_of

_AWQ, _GPTQ_V1, _GPTQ_V2 = "gemm", "gptq", "gptq_v2"  # the layouts, as config.json names them
_AUTO_ROUND_LAYOUTS = {
    "auto_round": _GPTQ_V2,
    "auto_round:gptqmodel": _GPTQ_V2,
    "auto_round:auto_gptq": _GPTQ_V1,
    "auto_round:gptq": _GPTQ_V1,
    "auto_round:auto_awq": _AWQ,
    "auto_round:awq": _AWQ,
}
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # of a word, for each of its channels


def unsigned_fields(words: Array, bits: int) -> Array:
    """The values of 4 or 8 bits along the last axis, from the lowest bits of each word."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return data
    pairs = data.astype(np.uint16)
    return ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)


def groups_of(
    main: Tensor,
    bits: int,
    size: int,
    integers: Array,
    scales: Array,
    offsets: Array | None,
    column_groups: Array,
) -> Groups:
    """Integers as `Groups`. Where a group's columns are scattered, they are sorted."""
    ic = integers.shape[1]
    in_order = np.arange(ic) // size
    order = None
    if not np.array_equal(column_groups, in_order):
        order = np.argsort(column_groups, kind="stable")
        if not np.array_equal(column_groups[order], in_order):
            raise main.error(f"has a g_idx that does not put {size} columns in each group")
        integers = integers[:, order]
    return Groups(integers_of(bits).name, None if size >= ic else size, integers, scales, offsets, order)


def _layout(main: Tensor, settings: Json) -> str:
    method = settings.get("quant_method")
    if method == "auto-round":
        packing = str(settings.get("packing_format"))
        if packing not in _AUTO_ROUND_LAYOUTS:
            raise main.error(f"has AutoRound's packing_format {packing!r:.40}, which intelgemm does not read")
        return _AUTO_ROUND_LAYOUTS[packing]
    if method == "awq":
        layout = str(settings.get("version") or settings.get("format") or _AWQ).lower()
        readable = [_AWQ]
    elif method == "gptq":
        layout = str(settings.get("checkpoint_format") or settings.get("format") or _GPTQ_V1).lower()
        readable = [_GPTQ_V1, _GPTQ_V2]
    else:
        raise main.error(f"may be GPTQ or AWQ: config.json's quant_method must say which, not {method!r:.40}")
    if settings.get("is_marlin_format"):
        layout = "marlin"
    if layout not in readable:
        raise main.error(f"is in the {method.upper()} layout {layout!r:.40}, which intelgemm does not read")
    return layout


@dataclass(kw_only=True)
class _Matrix:
    """One whose tensors have been checked. Any row needs all of them, so they are decoded once."""

    layout: str
    is_from_gptqmodel: bool
    bits: int
    group_size: int
    main: Tensor
    scales: Tensor
    zeros: Tensor
    column_groups: Array

    def _by_channel(self, fields: Array) -> Array:
        """From a column for each output channel, in the layout's order, to a row for each."""
        if self.layout == _AWQ:
            fields = fields.reshape(len(fields), -1, 8)[..., _AWQ_NIBBLES].reshape(fields.shape)
        return fields.T

    def _zero_points(self) -> Array:
        words = self.zeros.read().view(np.uint32)
        if self.layout != _GPTQ_V1:
            return unsigned_fields(words, self.bits)
        # Version 1 stores one less, and writers disagree on what that makes of zero.
        has_wrapped = (unsigned_fields(words, self.bits) == (1 << self.bits) - 1).any()
        if has_wrapped and not self.is_from_gptqmodel:
            problem = "has a zero point that GPTQ version 1 leaves ambiguous; save it as gptq_v2"
            raise self.zeros.error(problem)
        one_in_each_field = np.uint32(0x11111111 if self.bits == 4 else 0x01010101)
        return unsigned_fields(words + one_in_each_field, self.bits)

    @once
    def _whole(self) -> Groups:
        centre = 1 << self.bits - 1
        if self.layout == _AWQ:
            codes = self._by_channel(unsigned_fields(self.main.read(), self.bits))
        else:
            codes = unsigned_fields(self.main.read().T, self.bits)
        integers = (codes - np.uint8(centre)).view(np.int8)
        shifts = centre - self._by_channel(self._zero_points()).astype(np.float32)
        with _core.DefaultFloatMode(), np.errstate(all="ignore"):
            scales = self.scales.read().astype(np.float32).T
            offsets = shifts * scales if shifts.any() else None
        return groups_of(self.main, self.bits, self.group_size, integers, scales, offsets, self.column_groups)

    def groups(self, rows: slice) -> Groups:
        whole = self._whole
        offsets = None if whole.offsets is None else whole.offsets[rows]
        return replace(whole, integers=whole.integers[rows], scales=whole.scales[rows], offsets=offsets)

    def floats(self, rows: slice) -> Array:
        return self.groups(rows).to_float()


def _stated_group_size(module: str, ic: int, count: int, settings: Json) -> object:
    """AutoRound may give modules their own, under names or patterns that need not be those of the file."""
    extra = settings.get("extra_config")
    by_module = {
        name: own["group_size"]
        for name, own in (extra.items() if isinstance(extra, dict) else ())
        if isinstance(own, dict) and "group_size" in own
    }
    stated = settings.get("group_size"), *by_module.values()
    fitting = {size for size in stated if type(size) is int and size > 0 and -(-ic // size) == count}
    return by_module.get(module, fitting.pop() if len(fitting) == 1 else stated[0])


def _grouping(main: Tensor, order: Tensor | None, ic: int, count: int, settings: Json) -> tuple[int, Array]:
    """The size of a group, and each column's group."""
    if order and (not order.dtype.startswith("I") or order.shape != (ic,)):
        raise order.error(f"must give a group for each of {ic} columns")
    column_groups = order.read() if order else None
    size: object
    if count == 1:
        size = ic
    elif column_groups is None:
        size = _stated_group_size(main.name.rpartition(".")[0], ic, count, settings)
    else:
        size = int((column_groups == 0).sum())
    if type(size) is not int or size < 1 or -(-ic // size) != count:
        raise main.error(f"has {count} groups for {ic} columns, so its group_size cannot be {size!r:.20}")
    return size, np.arange(ic) // size if column_groups is None else column_groups


def decode(main: Tensor, sides: Callable[[str], Tensor | None], settings: Json) -> Weight:
    layout = _layout(main, settings)
    is_awq = layout == _AWQ
    scales = sides("scales")
    zeros = sides("qzeros")
    if not (scales and zeros and len(scales.shape) == len(zeros.shape) == 2 and 0 not in scales.shape):
        raise main.error("lacks its scales or qzeros, as matrices")
    if (main.dtype, zeros.dtype) != ("I32", "I32") or scales.dtype not in FLOATS:
        raise main.error("must be I32, as its qzeros must, and have scales that are floats")

    count, oc = scales.shape
    bits = 32 * zeros.shape[1] // oc  # from the tensors, since settings may differ from module to module
    if bits not in ((4,) if is_awq else (4, 8)) or zeros.shape != (count, oc * bits / 32):
        raise main.error(f"is {bits}-bit, and intelgemm reads AWQ of 4 bits and GPTQ of 4 and 8")
    # AWQ packs along the outputs, and GPTQ along the inputs.
    ic = main.shape[0] if is_awq else main.shape[0] * 32 // bits
    if main.shape[1] != (oc // 8 if is_awq else oc):
        raise main.error(f"has shape {list(main.shape)}, which does not fit scales of {list(scales.shape)}")
    require_supported_size(main, oc, ic)

    size, column_groups = _grouping(main, sides("g_idx"), ic, count, settings)
    matrix = _Matrix(
        layout=layout,
        is_from_gptqmodel="gptqmodel" in str(settings.get("meta")),
        bits=bits,
        group_size=size,
        main=main,
        scales=scales,
        zeros=zeros,
        column_groups=column_groups,
    )
    unit = "channel" if count == 1 else f"group of {size}"
    words = f"{'AWQ' if is_awq else 'GPTQ'} int{bits}, a scale for each {unit}"
    groups = StoredGroups(integers_of(bits), None if count == 1 else size, matrix.groups)
    return Weight(main, oc, ic, words, matrix.floats, groups=groups)
