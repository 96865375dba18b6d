"""Routed experts that a safetensors file stacks in two tensors, seen as a matrix for each."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from intelgemm._files.tensors import Tensor

_Finder = Callable[[str], Tensor]
_MAX_EXPERTS = 1 << 16
MXFP4_SUFFIX = "_blocks"  # of a stack that alternates
_SIDE_PARTS = ("scale", "scale_inv", "zero_point")


@dataclass(frozen=True)
class Stacked:
    """Where one matrix lies."""

    stack: str
    sides: Mapping[str, str]  # the stack's scales and zero points, by the names that a lone matrix's have
    expert: int
    half: int | None  # 0 for gate and 1 for up, which share a stack
    alternates: bool = False  # as in gpt-oss: floats are transposed, and the rows of gate and up take turns

    @property
    def rows(self) -> slice:
        """Its rows of a stack that alternates."""
        return slice(self.half or 0, None, 1 if self.half is None else 2)

    def side(self, part: str, tensor: _Finder) -> Tensor | None:
        if part not in self.sides:
            return None
        if (whole := tensor(self.sides[part])).shape in ((), (1,)):
            return whole
        if whole.shape[0] != (experts := tensor(self.stack).shape[0]):
            raise whole.error(f"must have one value, or a part for each of {experts} experts")
        return whole.part(self.expert)


def find_stacks(stored: Mapping[str, str], tensor: _Finder) -> dict[str, Stacked]:
    """By module. Only [experts, gate and up, hidden] counts: transposed stacks have their own gates."""
    found: dict[str, Stacked] = {}
    for name in stored:
        base, suffix = name.removesuffix(".weight"), ".weight" * name.endswith(".weight")
        prefix = base.removesuffix(".down_proj")
        first = f"{prefix}.gate_up_proj{suffix}"
        if not base.endswith("experts.down_proj") or first not in stored:
            continue
        if len(sizes := tensor(name).shape) != 3 or tensor(first).shape != (sizes[0], 2 * sizes[2], sizes[1]):
            continue
        if not 0 < sizes[0] <= _MAX_EXPERTS or f"{base}_bias" in stored or f"{base}.bias" in stored:
            continue
        for matrix, stack, half in (("gate", first, 0), ("up", first, 1), ("down", name, None)):
            starts = [stack.removesuffix(".weight") + joint for joint in ("_", "_weight_", ".weight_")]
            sides = {f"weight_{end}": at + end for end in _SIDE_PARTS for at in starts if at + end in stored}
            for index in range(sizes[0]):
                found[f"{prefix}.{index}.{matrix}_proj"] = Stacked(stack, sides, index, half)
    return found


def find_alternating_stacks(stored: Mapping[str, str], tensor: _Finder) -> dict[str, Stacked]:
    """By module. Each has a bias, and holds floats or MXFP4's blocks."""
    found: dict[str, Stacked] = {}
    for name in stored:
        if not (match := re.fullmatch(rf"((.*\.experts)\.(gate_up|down)_proj)({MXFP4_SUFFIX})?", name)):
            continue
        base, prefix, kind, blocks = match.groups()
        sizes = tensor(name).shape if f"{base}_bias" in stored else ()
        if len(sizes) != 3 + bool(blocks) or sizes[0] > _MAX_EXPERTS:
            continue
        sides = {"bias": f"{base}_bias", "weight_scale": f"{base}_scales"}
        sides = {own: side for own, side in sides.items() if side in stored}
        for matrix, half in [("down", None)] if kind == "down" else [("gate", 0), ("up", 1)]:
            for index in range(sizes[0]):
                found[f"{prefix}.{index}.{matrix}_proj"] = Stacked(name, sides, index, half, True)
    return found
