"""A network that is ready to run, with its named inputs and outputs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

import numpy as np

from intelgemm import _core
from intelgemm._base.objects import once
from intelgemm._layers.dtypes import Array
from intelgemm._weights.prepared import Table


@dataclass(frozen=True)
class Part:
    """A step as reports see it: its kind, and the bytes of weights that one token reads in it."""

    kind: str
    weights: int
    unread: int = 0  # the bytes of the experts that the token has not chosen


@dataclass(frozen=True)
class Exchange:
    """The arrays that one run takes from its caller and fills for it. Each has a row for each token."""

    native: _core.Exchange
    outputs: dict[str, Array]  # [tokens, heads, size]


def _require_known(kind: str, names: Iterable[str], known: Iterable[str]) -> None:
    unknown = set(names).difference(known)
    if unknown:
        close = get_close_matches(min(unknown), list(known), n=1)
        advice = f"; the closest is {close[0]!r}" if close else ""
        raise ValueError(f"the network has no {kind} called {min(unknown)!r}{advice}")


def _in_order(arrays: Mapping[str, Array], indices: Mapping[str, int]) -> list[Array | None]:
    """A network has hundreds of outputs, of which a run uses few."""
    listed: list[Array | None] = [None] * len(indices)
    for name, array in arrays.items():
        listed[indices[name]] = array
    return listed


@dataclass(frozen=True, kw_only=True)
class Network:
    native: _core.Network
    parts: list[Part]
    matrices: list[_core.Matrix]
    embedding: Table | None  # its own table of tokens
    nbytes: int
    vocab_size: int
    context: int
    # The rows that a caller may give or ask for, in the native network's order.
    input_widths: dict[str, int]
    required_inputs: frozenset[str]
    output_shapes: dict[str, tuple[int, int]]  # heads and size
    widened: int = 0  # the layers in which a trial found that attention needs two planes
    uneven_attentions: Sequence[int] = ()  # the trial's result, as a prepared model stores it

    @once
    def input_indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.input_widths)}

    @once
    def output_indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.output_shapes)}

    @property
    def token_bytes(self) -> int:
        """The bytes of weights that one token reads."""
        return sum(part.weights for part in self.parts)

    def exchange(self, rows: int, inputs: Mapping[str, Array], outputs: Sequence[str]) -> Exchange:
        """For a run of so many tokens, which takes these inputs and gives these outputs."""
        _require_known("input", inputs, self.input_widths)
        _require_known("output", outputs, self.output_shapes)
        for name, values in inputs.items():
            wanted = rows, self.input_widths[name]
            if values.shape != wanted:
                raise ValueError(f"the input {name} must have shape {list(wanted)}, got {list(values.shape)}")
        given = {name: np.ascontiguousarray(values, np.float32) for name, values in inputs.items()}
        results = {name: np.empty((rows, *self.output_shapes[name]), np.float32) for name in outputs}
        native = _core.Exchange(
            inputs=_in_order(given, self.input_indices), outputs=_in_order(results, self.output_indices)
        )
        return Exchange(native, results)

    def sample(
        self, tokens: list[int], inputs: Mapping[str, Array], outputs: Sequence[str]
    ) -> dict[str, Array]:
        """The outputs for a few tokens at the start of a sequence. It keeps no cache, and gives no logits."""
        exchange = self.exchange(len(tokens), inputs, outputs)
        self.native.run(
            caches=[self.native.new_cache()],
            tokens=[tokens],
            logit_rows=[0],
            require_room=lambda size: None,
            step_ns=None,
            profile=None,
            exchange=exchange.native,
        )
        return exchange.outputs
