"""The rounded weights that are no layer, which their steps lay out in ways of their own."""

from dataclasses import dataclass

from intelgemm._layers.dtypes import Array


@dataclass(frozen=True)
class Int8Rows:
    integers: Array  # [oc, ic]
    scales: Array  # float32 [oc]


@dataclass(frozen=True)
class TwiceRounded:
    """A matrix is the sum of the two."""

    first: Int8Rows
    remainder: Int8Rows


@dataclass(frozen=True)
class Table:
    """An embedding: floats, or int8 with a scale for each `EMBEDDING_GROUP` values of a row."""

    values: Array
    scales: Array | None = None

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + (0 if self.scales is None else self.scales.nbytes)


Rounded = Int8Rows | TwiceRounded | Table
