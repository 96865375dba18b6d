"""Tells how a safetensors checkpoint stores one matrix. docs/checkpoints.md lists the ways."""

import re
from collections.abc import Callable, Iterable

from intelgemm._base.checks import Json
from intelgemm._files import fp4, gptq, scaled
from intelgemm._files.stored import Stored
from intelgemm._files.tensors import FLOATS, Tensor
from intelgemm._files.weight import Source, Weight

# The last names of the tensors that make up a matrix. One of the main parts holds its weights.
MAIN_PARTS = ("weight", "weight_packed", "qweight", "compressed")
_SIDE_PARTS = """weight_scale weight_scale_inv weight_zero_point weight_shape weight_g_idx input_scale
input_zero_point SCB weight_format qzeros scales g_idx weight_global_scale weight_scale_2 input_global_scale
""".split()
PARTS = frozenset((*MAIN_PARTS, *_SIDE_PARTS))
_ALL_ROWS = slice(0, None, 1)


class SideTensors:
    """The tensors beside a matrix's main one, by their last names. It notes which were never asked for."""

    def __init__(self, parts: Iterable[str], find: Callable[[str], Tensor | None]) -> None:
        self._parts = set(parts)
        self._find = find
        self.unused = set(self._parts)

    def get(self, part: str) -> Tensor | None:
        self.unused.discard(part)
        return self._find(part) if part in self._parts else None


def matrix_shape(tensor: Tensor) -> tuple[int, int]:
    if len(tensor.shape) != 2:
        raise tensor.error(f"must be a matrix, got shape {list(tensor.shape)}")
    return tensor.shape[0], tensor.shape[1]


def _names_module(target: str, module: str) -> bool:
    if not target.startswith("re:"):
        return target == module
    try:
        return bool(re.match(target.removeprefix("re:"), module))
    except re.error as error:
        raise ValueError(f"config.json: the target {target!r} is no regular expression: {error}") from None


def _schemes(module: str, settings: Json) -> list[Json]:
    """The compressed-tensors schemes for a module's weights: those that name it, else those for a class."""
    groups = settings.get("config_groups")
    by_name, by_class = [], []
    for group in groups.values() if isinstance(groups, dict) else ():
        match group:
            case {"weights": dict(scheme), "targets": list(targets)}:
                for target in map(str, targets):
                    if _names_module(target, module):
                        by_name.append(scheme)
                    if target.isidentifier() and target[0].isupper():
                        by_class.append(scheme)
    return by_name or by_class


def from_columns(main: Tensor, columns: slice = _ALL_ROWS) -> Weight:
    """A matrix of floats that is stored as [ic, oc]."""
    ic, stored_columns = matrix_shape(main)
    oc = stored_columns // columns.step
    stored = Stored(
        layout="columns", values=main, oc=oc, ic=ic, first_row=columns.start, row_step=columns.step
    )
    return Weight.of(stored, f"{main.dtype}, stored as [ic, oc]")


def decode(module: str, main: Tensor, main_part: str, sides: SideTensors, settings: Json) -> Weight:
    """`settings` is the checkpoint's quantization_config."""
    if main_part == "compressed":
        raise main.error("is in a sparse format, which intelgemm does not read")
    oc, ic = matrix_shape(main)
    if main_part == "qweight":
        return gptq.decode(main, sides.get, settings)
    if main_part == "weight" and main.dtype in FLOATS:
        return Weight(
            main,
            oc,
            ic,
            main.dtype,
            main.read,
            source=Source(Stored(layout="rows", values=main, oc=oc, ic=ic)),
        )

    schemes = _schemes(module, settings)
    scheme = schemes[0] if schemes else {}
    if (main_part == "weight_packed" and scheme.get("type") == "float") or sides.get("weight_scale_2"):
        return fp4.decode(main, sides.get, _ALL_ROWS)
    if main_part == "weight_packed":
        codes = scaled.packed_codes(main, sides.get("weight_shape"), scheme.get("num_bits"))
    elif main.dtype in ("I8", "F8_E4M3", "F8_E5M2"):
        bits = 4 if main.dtype == "I8" and scheme.get("num_bits") == 4 else 8
        codes = scaled.Codes(main, ic, bits)
    else:
        raise main.error(f"is {main.dtype}; intelgemm reads floats, int8 and FP8")
    block_sizes = [settings.get("weight_block_size")]
    for each in schemes:
        block_sizes += [each.get("block_structure"), [1, each.get("group_size")]]
    return scaled.decode(codes, sides.get, block_sizes)
