"""Routed experts that a safetensors file stacks in two tensors, seen as a matrix for each."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

from intelgemm._base.checks import Json
from intelgemm._files.tensors import Tensor

_Finder = Callable[[str], Tensor]
_MAX_EXPERTS = 1 << 16
MXFP4_SUFFIX = "_blocks"


@dataclass(frozen=True, kw_only=True)
class Stacking:
    """How a family's files stack a layer's experts.

    `gate_up` is [experts, 2 * width, hidden], with the gate's rows first, and `down` is [experts, hidden,
    width]. Both are ends of tensors' names, without a last `.weight`. If the rest of those names is
    PARENT, the matrices appear as `PARENT.experts.0.gate_proj`, `up_proj` and `down_proj`, and so on.
    """

    gate_up: str = "experts.gate_up_proj"
    down: str = "experts.down_proj"
    # The gate's and up's rows alternate, each stack has a `_bias`, and it is transposed floats or MXFP4.
    is_interleaved: bool = False
    # Whether transformers also reads this family's experts from a matrix each. `convert` may then write that.
    can_be_unstacked: bool = False

    @property
    def is_usual(self) -> bool:
        """Whether the stacks are laid out as transformers' classes hold them in memory."""
        return (self.gate_up, self.down, self.is_interleaved) == (USUAL.gate_up, USUAL.down, False)


USUAL = Stacking(can_be_unstacked=True)


@dataclass(frozen=True, kw_only=True)
class StackedMatrix:
    """Where one expert's matrix lies."""

    stacking: Stacking
    stack: str
    sides: Mapping[str, str]  # the stack's scales and the like, by the last names that a lone matrix's have
    experts: int
    expert: int
    half: int | None  # 0 for gate and 1 for up, which share a stack

    @property
    def interleaved_rows(self) -> slice:
        return slice(0, None, 1) if self.half is None else slice(self.half, None, 2)

    def main(self, find: _Finder) -> Tensor:
        """This expert's part of the stack."""
        stack = find(self.stack)
        if len(stack.shape) < 3 or stack.shape[0] != self.experts:
            raise stack.error(
                f"must have a matrix for each of {self.experts} experts, got {list(stack.shape)}"
            )
        return stack.part(self.expert)

    def side(self, part: str, find: _Finder) -> Tensor | None:
        """This expert's part of one of the tensors beside the stack."""
        if part not in self.sides:
            return None
        whole = find(self.sides[part])
        if whole.shape in ((), (1,)):
            return whole
        if whole.shape[0] != self.experts:
            raise whole.error(f"must have one value, or a part for each of {self.experts} experts")
        return whole.part(self.expert)


@dataclass(frozen=True)
class _Stack:
    parent: str  # with its last dot
    name: str
    holds_down: bool
    experts: int
    sides: Mapping[str, str]


def _scales_beside(stack: str, stored: Collection[str]) -> dict[str, str]:
    sides = {}
    for part in ("scale", "scale_inv", "zero_point"):
        for joint in ("_", "_weight_", ".weight_"):  # writers differ
            name = stack.removesuffix(".weight") + joint + part
            if name in stored:
                sides[f"weight_{part}"] = name
    return sides


def _plain_stacks(stacking: Stacking, stored: Collection[str], find: _Finder) -> Iterator[_Stack]:
    """Stacks of other shapes, or with biases, are left alone: their models have gates of their own."""
    for down in stored:
        base = down.removesuffix(".weight")
        if not base.endswith(stacking.down):
            continue
        parent = base.removesuffix(stacking.down)
        gate_up = parent + stacking.gate_up + down.removeprefix(base)
        has_bias = f"{base}_bias" in stored or f"{base}.bias" in stored
        if gate_up not in stored or has_bias or len(find(down).shape) != 3:
            continue
        experts, hidden, width = find(down).shape
        if find(gate_up).shape == (experts, 2 * width, hidden) and experts <= _MAX_EXPERTS:
            yield _Stack(parent, gate_up, False, experts, _scales_beside(gate_up, stored))
            yield _Stack(parent, down, True, experts, _scales_beside(down, stored))


def _interleaved_stacks(
    stacking: Stacking, stored: Collection[str], find: _Finder, config: Json
) -> Iterator[_Stack]:
    """Their names tell them apart, so with a count in the config, no shard is needed."""
    stated = config.get("num_local_experts")
    for name in stored:
        base = name.removesuffix(MXFP4_SUFFIX)
        if not base.endswith((stacking.gate_up, stacking.down)) or f"{base}_bias" not in stored:
            continue
        experts = stated if type(stated) is int else next(iter(find(name).shape), 0)
        if not 0 < experts <= _MAX_EXPERTS:
            continue
        sides = {"bias": f"{base}_bias"}
        if f"{base}_scales" in stored:
            sides["weight_scale"] = f"{base}_scales"
        holds_down = base.endswith(stacking.down)
        parent = base.removesuffix(stacking.down if holds_down else stacking.gate_up)
        yield _Stack(parent, name, holds_down, experts, sides)


def find_stacked_matrices(
    stacking: Stacking, stored: Collection[str], find: _Finder, config: Json
) -> dict[str, StackedMatrix]:
    """The experts' matrices by module. `stored` has the names of the file's tensors."""
    if stacking.is_interleaved:
        stacks = _interleaved_stacks(stacking, stored, find, config)
    else:
        stacks = _plain_stacks(stacking, stored, find)
    found = {}
    for stack in stacks:
        halves: dict[str, int | None] = {"down_proj": None}
        if not stack.holds_down:
            halves = {"gate_proj": 0, "up_proj": 1}
        for matrix, half in halves.items():
            for expert in range(stack.experts):
                found[f"{stack.parent}experts.{expert}.{matrix}"] = StackedMatrix(
                    stacking=stacking,
                    stack=stack.name,
                    sides=stack.sides,
                    experts=stack.experts,
                    expert=expert,
                    half=half,
                )
    return found
