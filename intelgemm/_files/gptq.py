"""GPTQ and AWQ. Both store a matrix as [ic, oc], packed into int32, with a zero point for each group."""

from collections.abc import Callable

from intelgemm._base.checks import Json
from intelgemm._files.stored import Extras, Stored, holds_only, scattered
from intelgemm._files.tensors import FLOATS, Tensor
from intelgemm._files.weight import Weight, require_supported_size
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


def _zero_point_form(layout: str, settings: Json) -> str:
    """Version 1 stores one less, and writers disagree on what that makes of zero."""
    if layout != _GPTQ_V1:
        return "packed"
    return "less one" if "gptqmodel" in str(settings.get("meta")) else "less one, unclear"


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


def _group_size(main: Tensor, order: Tensor | None, ic: int, count: int, settings: Json) -> int:
    if order and (not order.dtype.startswith("I") or order.shape != (ic,)):
        raise order.error(f"must give a group for each of {ic} columns")
    size: object
    if count == 1:
        size = ic
    elif order is None:
        size = _stated_group_size(main.name.rpartition(".")[0], ic, count, settings)
    else:
        size = int((order.read() == 0).sum())
    if type(size) is not int or size < 1 or -(-ic // size) != count:
        raise main.error(f"has {count} groups for {ic} columns, so its group_size cannot be {size!r:.20}")
    return size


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

    order = sides("g_idx")
    size = _group_size(main, order, ic, count, settings)

    def read_extras() -> Extras:
        extras = scattered(order.read(), size) if order else Extras()
        if extras.column_groups is not None and extras.order is None:
            raise main.error(f"has a g_idx that does not put {size} columns in each group")
        centre = (1 << bits - 1) - (layout == _GPTQ_V1)
        return extras if holds_only(zeros, bits, centre) else extras._replace(zero_points=zeros)

    stored = Stored(
        layout="awq" if is_awq else "gptq",
        values=main,
        oc=oc,
        ic=ic,
        traits=integers_of(bits),
        scales=scales,
        zero_point_form=_zero_point_form(layout, settings),
        group_size=None if count == 1 else size,
        read_extras=read_extras,
    )
    unit = "channel" if count == 1 else f"group of {size}"
    return Weight.of(stored, f"{'AWQ' if is_awq else 'GPTQ'} int{bits}, a scale for each {unit}")
