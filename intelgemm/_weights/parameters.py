"""What a network asks of a checkpoint: its tensors by name, and which of them may be balanced together."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from intelgemm import _core
from intelgemm._base.objects import once
from intelgemm._layers.dtypes import Array


@dataclass(frozen=True)
class Vector:
    """A tensor that is held as float32."""

    name: str
    size: int
    inner: tuple[int, ...] = ()  # further dimensions, as a convolution's weights have

    @property
    def shape(self) -> tuple[int, ...]:
        return self.size, *self.inner


class Role(Enum):
    """What a network does with a matrix. The recipe decides from this how it is held."""

    LAYER = auto()
    HEAD = auto()
    DRAFT_HEAD = auto()  # a drafter's, whose errors cost only some speed
    ROUTER = auto()
    LATENT = auto()  # `kv_b_proj`, which latent attention takes apart by head
    EMBEDDING = auto()

    @once
    def is_linear(self) -> bool:
        """Whether it becomes a `Linear`, with its module's bias. The others are left to their steps."""
        return self in (Role.LAYER, Role.HEAD, Role.DRAFT_HEAD)


@dataclass(frozen=True)
class Matrix:
    module: str
    oc: int
    ic: int
    bias: bool = False
    role: Role = Role.LAYER
    half: int | None = None  # if the module has twice `oc` rows, 0 for the first and 1 for the second half

    def __hash__(self) -> int:
        return hash(self.module)  # which the string remembers


Parameter = Vector | Matrix


@dataclass(frozen=True)
class NormWeights:
    """What a norm multiplies by: factor * (vector + offset). With no vector, that is all ones."""

    size: int
    vector: Vector | None
    offset: float = 0.0
    factor: float = 1.0

    def values(self, vectors: Mapping[Vector, Array]) -> Array:
        stored = vectors[self.vector] if self.vector else np.ones(self.size, np.float32)
        with _core.DefaultFloatMode():
            return (stored + np.float32(self.offset)) * np.float32(self.factor)


class Aim(Enum):
    """What balancing a norm against its readers tries to reach."""

    MATCH_THE_NORM = auto()  # columns as large as their inputs, whose sizes the norm's weights show
    EQUAL_COLUMNS = auto()
    ROOT_OF_THE_NORM = auto()  # a head and its input each take half of the norm's unevenness
    NO_OUTLIERS = auto()  # it changes only the columns that make up for the norm's weights by far


@dataclass(frozen=True)
class NormAndReaders:
    """A norm, and all the matrices that read its result."""

    norm: NormWeights
    readers: tuple[Matrix, ...]
    aim: Aim


@dataclass(frozen=True)
class ValuesAndOutput:
    """Attention's `v_proj`, with so many heads, and the `o_proj` that alone reads their mixtures."""

    values: Matrix
    output: Matrix
    heads: int


class MlpMatrices(NamedTuple):
    gate: Matrix
    up: Matrix
    down: Matrix


@dataclass(frozen=True, kw_only=True)
class Needs:
    """All that one network asks for. The matrices are in the order in which a token reads them."""

    vectors: list[Vector]
    matrices: list[Matrix]
    norms: list[NormAndReaders]
    attentions: list[ValuesAndOutput]
    mlps: list[MlpMatrices]

    @property
    def weight_count(self) -> int:
        return sum(matrix.oc * matrix.ic for matrix in self.matrices)

    def among(self, matrices: Container[Matrix]) -> "Needs":
        """What concerns these matrices, which must hold all or none of those that are balanced together."""
        return Needs(
            vectors=self.vectors,
            matrices=[matrix for matrix in self.matrices if matrix in matrices],
            norms=[norm for norm in self.norms if norm.readers[0] in matrices],
            attentions=[attention for attention in self.attentions if attention.values in matrices],
            mlps=[mlp for mlp in self.mlps if mlp.down in matrices],
        )


@dataclass(frozen=True, kw_only=True)
class Reading:
    """The rows that some matrices took, while a sample of tokens ran."""

    matrices: Sequence[Matrix]
    rows: Array
    is_first: Array  # for each row, whether its token is the first of a sequence
    # If each input is in proportion to a row of this matrix, and only these read it.
    maker: Matrix | None = None
