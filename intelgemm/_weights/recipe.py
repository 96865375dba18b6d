"""Decides how each matrix is held. Everything that loads or converts weights asks here.

docs/checkpoints.md gives the same rules to users, and docs/numerics.md the reasons for the decoder's.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cache

from intelgemm import _core
from intelgemm._files import names
from intelgemm._files.checkpoint import Checkpoint
from intelgemm._files.tensors import DTYPES
from intelgemm._files.weight import Weight
from intelgemm._layers.options import LayerOptions
from intelgemm._planning.plan import INT8, Form
from intelgemm._planning.precision import AS_STORED, Precision, levels_of
from intelgemm._weights.allotting import allot_bits
from intelgemm._weights.parameters import Needs, Role

# Values of `activations`. The first is a decoder's default.
FAST = "int8+"
PRECISE = "int8x2"

# With 4 bits, SmolLM2-135M guesses two tokens in a hundred fewer of 1.7B's. With 5 it loses next to none.
_DRAFT_HEAD_BITS = 5

# The decoder runs the first only as int8, and transformers cannot load the second packed.
_NEVER_UNDER_8_BITS = re.compile(r"kv_b_proj$|vision_tower\.")


class Method(Enum):
    KEEP_INT8 = auto()  # the file's own integers, with a scale for each row
    KEEP_GROUPS = auto()  # the file's own integers and groups
    ROUND_TO_INT8 = auto()
    ROUND_TO_GROUPS = auto()
    ROUND_TO_LEVELS = auto()  # after a calibration
    ROUND_TWICE = auto()  # to int8, and what that loses to int8 again
    FLOAT_TABLE = auto()  # an embedding
    INT8_TABLE = auto()  # an embedding, with a scale for each few values
    KEEP_TABLE = auto()  # a prepared model's INT8_TABLE


@dataclass(frozen=True)
class Holding:
    """How one matrix is held."""

    method: Method
    activations: str  # how the rows that it multiplies are quantized
    precision: Precision = AS_STORED  # for ROUND_TO_GROUPS and ROUND_TO_LEVELS
    is_rotated: bool = False
    is_exact: bool = False  # groups are summed in integers, if their scales allow it
    dtype: str = "F32"  # for FLOAT_TABLE

    @property
    def keeps_integers(self) -> bool:
        return self.method in (Method.KEEP_INT8, Method.KEEP_GROUPS)

    @property
    def form(self) -> Form:
        """The format that a layer's floats are rounded to."""
        if self.method is Method.ROUND_TO_LEVELS:
            return levels_of(self.precision.for_floats[0])
        if self.method is Method.ROUND_TO_GROUPS:
            return self.precision.form._replace(is_exact=self.is_exact)
        return INT8

    def nbytes(self, weight: Weight) -> int:
        """About how much memory the weight will take."""
        bytes_per_weight: float
        if self.method is Method.KEEP_GROUPS and weight.groups:
            bytes_per_weight = weight.groups.form.native.bytes_per_weight
        elif self.method is Method.ROUND_TWICE:
            bytes_per_weight = 2
        elif self.method is Method.FLOAT_TABLE:
            bytes_per_weight = DTYPES[self.dtype].itemsize
        elif self.method in (Method.INT8_TABLE, Method.KEEP_TABLE):
            bytes_per_weight = 1 + 4 / _core.EMBEDDING_GROUP
        else:
            bytes_per_weight = self.form.native.bytes_per_weight
        return int(weight.oc * weight.ic * bytes_per_weight)


@cache
def _int8_holding(activations: str, is_rotated: bool) -> Holding:
    """A mixture asks for it a hundred thousand times."""
    return Holding(Method.ROUND_TO_INT8, activations, is_rotated=is_rotated)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The user's options, and what the way of loading allows. It holds nothing about the machine."""

    activations: str
    precision: Precision
    source_is_low_bit: bool = False
    spares_some: bool = False  # in a whole model, some matrices never get under 8 bits
    keeps_groups: bool = True
    may_transform: bool = False  # floats are balanced and rotated, so their integers differ from a layer's
    is_for_decoder: bool = False  # which is not bound to a layer's formats and arithmetic
    allotted_bits: Mapping[str, int] = field(default_factory=dict)  # by module, for those with levels

    @classmethod
    def of_layers(cls, options: LayerOptions, checkpoint: Checkpoint | None = None) -> "Recipe":
        """For layers that a user takes one by one. Each gets the bits that were asked for."""
        is_low_bit = checkpoint is not None and checkpoint.is_low_bit
        return cls(activations=options.activations, precision=options.precision, source_is_low_bit=is_low_bit)

    @classmethod
    def of_model(cls, options: LayerOptions, checkpoint: Checkpoint | None = None) -> "Recipe":
        """For a whole model whose layers users may look at."""
        return replace(cls.of_layers(options, checkpoint), spares_some=True)

    @classmethod
    def of_decoder(cls, options: LayerOptions, checkpoint: Checkpoint | None = None) -> "Recipe":
        return replace(
            cls.of_model(options, checkpoint), may_transform=options.activations == FAST, is_for_decoder=True
        )

    @classmethod
    def of_conversion(cls, precision: Precision) -> "Recipe":
        """For a converted checkpoint, which has one scheme for all its matrices."""
        return cls(activations="int8", precision=precision, spares_some=True, keeps_groups=False)

    @property
    def uses_levels(self) -> bool:
        bits, group_size = self.precision
        return self.is_for_decoder and bits is not None and bits < 8 and group_size is None

    def for_network(self, needs: Needs) -> "Recipe":
        """The recipe with more bits for the matrices of this network that need them most."""
        if not self.uses_levels:
            return self
        layers = [each for each in needs.matrices if each.role is Role.LAYER and not self.spares(each.module)]
        return replace(self, allotted_bits=allot_bits(layers, needs.mlps, self.precision.for_floats[0]))

    def spares(self, module: str) -> bool:
        """Whether this matrix keeps 8 bits, although fewer were asked for."""
        bits, _ = self.precision.for_floats
        if not self.spares_some or bits == 8:
            return False
        return names.is_head_or_router(module) or bool(_NEVER_UNDER_8_BITS.search(module))

    def precision_of(self, module: str) -> Precision:
        return AS_STORED if self.spares(module) else self.precision

    def activations_of(self, role: Role) -> str:
        """The head's error goes straight into the logits, and a router's into the choice of experts."""
        is_precise = role is Role.ROUTER or (role is Role.HEAD and self.activations == FAST)
        return PRECISE if is_precise else self.activations

    @property
    def least_bytes_per_weight(self) -> float:
        """A lower bound for a model whose tensors have not been looked at."""
        keeps_few_bits = self.source_is_low_bit and self.precision.bits is None
        return 0.5 if keeps_few_bits else self.precision.for_floats[0] / 8

    def holding(self, module: str, weight: Weight, role: Role = Role.LAYER) -> Holding:
        activations = self.activations_of(role)
        if role is Role.EMBEDDING:
            return self._table(weight)
        if role is Role.ROUTER:
            return Holding(Method.ROUND_TWICE, activations)
        has_few_bits = weight.groups is not None and weight.groups.traits.bits <= _DRAFT_HEAD_BITS
        if role is Role.DRAFT_HEAD and self.may_transform and not has_few_bits:
            precision = Precision(_DRAFT_HEAD_BITS)
            return Holding(Method.ROUND_TO_LEVELS, activations, precision=precision, is_rotated=True)
        if role.is_linear and self._keeps_groups_of(weight, self.precision_of(module)):
            return Holding(Method.KEEP_GROUPS, activations, is_exact=self._sums_exactly)
        of_floats = self.holding_of_floats(module, role)
        if weight.int8 and of_floats.method is Method.ROUND_TO_INT8:
            return Holding(Method.KEEP_INT8, activations)
        return of_floats

    def holding_of_floats(self, module: str, role: Role) -> Holding:
        """For a matrix that multiplies rows, and is no router."""
        activations = self.activations_of(role)
        if not role.is_linear:
            return Holding(Method.ROUND_TO_INT8, activations)
        precision = self.precision_of(module)
        bits, group_size = precision.for_floats
        if not group_size:
            return _int8_holding(activations, self.may_transform)
        if not self.uses_levels:
            return Holding(
                Method.ROUND_TO_GROUPS, activations, precision=precision, is_exact=self._sums_exactly
            )
        allotted = Precision(self.allotted_bits.get(module, bits))
        return Holding(Method.ROUND_TO_LEVELS, activations, precision=allotted, is_rotated=True)

    def may_balance(self, module: str, weight: Weight) -> bool:
        """Whether its columns and rows may be scaled, which only a layer that is rotated allows."""
        return self.may_transform and self.holding(module, weight).is_rotated

    @property
    def _sums_exactly(self) -> bool:
        """Exact sums leave the scales of 8-bit groups 8 bits, and whoever asks for such groups wants more."""
        bits, group_size = self.precision.for_floats
        return self.is_for_decoder and not (bits == 8 and group_size)

    def _keeps_groups_of(self, weight: Weight, precision: Precision) -> bool:
        stored = weight.groups
        if not (self.keeps_groups and stored) or precision.bits not in (None, stored.traits.bits):
            return False
        if stored.traits.bits < 8:
            return precision.bits is None or precision.group_size in (None, stored.group_size)
        if precision.group_size:
            return precision.group_size == stored.group_size
        # The maker of a file with few bits chose 8 for the matrices that need them most.
        return precision.bits is None and not weight.int8 and self.source_is_low_bit

    def _table(self, weight: Weight) -> Holding:
        bits = self.precision.bits
        has_few_bits = bits < 8 if bits else self.source_is_low_bit
        if has_few_bits and self.may_transform and weight.ic % _core.EMBEDDING_GROUP == 0:
            return Holding(
                Method.INT8_TABLE, self.activations
            )  # beside such weights, it loses next to nothing
        stored = weight.tensor.dtype
        if stored in DTYPES:
            dtype = stored if stored in ("F16", "BF16") else "F32"
        else:
            # float16 loses next to nothing of GGUF's blocks. But a converted file would differ.
            may_round = self.activations == FAST or (self.source_is_low_bit and not bits)
            dtype = "F16" if may_round else "F32"
        return Holding(Method.FLOAT_TABLE, self.activations, dtype=dtype)
