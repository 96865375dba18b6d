"""A network before it is loaded. An architecture lists its steps here, and names the tensors for each.

Steps hand rows to each other in buffers, which are named here and reused by every layer.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from intelgemm import _core
from intelgemm._core import Place
from intelgemm._decoder.rotary import Rotary, read_rotary
from intelgemm._decoder.settings import Settings
from intelgemm._decoder.tensors import Tensors
from intelgemm._layers.dtypes import DTYPE_CODES
from intelgemm._layers.fused import GatedMLP, MultiLinear
from intelgemm._layers.layer import Layer, packed_bytes, weight_bytes
from intelgemm._layers.linear import Linear
from intelgemm._layers.team import planner_of, workers_of
from intelgemm._planning.planner import choose_light

NO_WINDOW = _core.MAX_POSITIONS
_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "gelu_tanh"),
}
_PASS_ROWS = 256  # with more, the buffers would leave the caches and the multiplies would gain nothing

LazyNorm = Callable[[], _core.Norm]


@dataclass(frozen=True)
class Part:
    """A step as reports see it: its kind, and the bytes of weights that one token reads in it."""

    kind: str
    weights: int = 0


# A step, and its Part's bytes.
Made = tuple[_core.Step, int]


@dataclass(frozen=True)
class Network:
    native: _core.Network
    parts: list[Part]  # the embedding, each step, and the head
    matrices: list[_core.Matrix]
    nbytes: int
    vocab_size: int
    context: int

    @property
    def token_bytes(self) -> int:
        """The bytes of weights that one token reads."""
        return sum(part.weights for part in self.parts)


@dataclass(frozen=True)
class Heads:
    """The heads of grouped-query attention."""

    queries: int
    keys: int
    size: int


class Blueprint:
    def __init__(self, settings: Settings, tensors: Tensors) -> None:
        self.settings, self.tensors = settings, tensors
        self.hidden, self.layers = settings.size("hidden_size"), settings.size("num_hidden_layers", high=4096)
        self.vocab_size = settings.size("vocab_size", high=1 << 24)
        self.default_epsilon = 1e-6
        self.pass_rows = _PASS_ROWS
        self.rotary: Rotary
        self.cache_shape: _core.CacheShape
        self._activation = _ACTIVATIONS[settings.choice("hidden_act", _ACTIVATIONS, "silu")]
        self._widths: dict[str, int] = {}
        self._steps: list[tuple[str, Callable[[], Made]]] = []
        self._matrices: list[_core.Matrix] = []
        self.residual = self.buffer("residual", self.hidden)

    def buffer(self, name: str, columns: int) -> Place:
        self._widths[name] = max(self._widths.get(name, 0), columns)
        return Place(list(self._widths).index(name), 0, columns)

    def add(self, kind: str, make: Callable[[], Made]) -> None:
        self._steps.append((kind, make))

    def hold(self, matrices: Sequence[_core.Matrix]) -> int:
        """Notes matrices as the network's, and returns their bytes."""
        self._matrices += matrices
        return weight_bytes(matrices)

    def step_of(self, layer: Layer, x: Place, norm: _core.Norm, outs: list[Place]) -> Made:
        """Applies a layer to the normed x. An output to the residual is added to it."""
        return _core.OpStep(layer._op, x, norm, outs, outs[0] is self.residual), self.hold(layer._matrices)

    def norm(self, module: str, size: int | None = None) -> LazyNorm:
        return self.tensors.want_norm(
            module, size or self.hidden, self.settings.number("rms_norm_eps", self.default_epsilon, low=0)
        )

    def read_rotary(self, size: int, context: int, base: float = 10000.0) -> None:
        self.rotary = read_rotary(self.settings, size, context, base)
        if "rope_freqs.weight" in self.tensors:  # how GGUF stores Llama 3's scaling
            divisors = self.tensors.want_vector("rope_freqs.weight", size // 2)()
            if divisors.min() < 0.1:
                raise self.settings.error(f"rope_freqs.weight cannot hold {divisors.min()}")
            self.rotary = replace(self.rotary, frequencies=self.rotary.frequencies / divisors)

    def project(
        self, kind: str, x: Place, norm: LazyNorm, linears: Sequence[Callable[[], Linear]], outs: list[Place]
    ) -> None:
        self.add(kind, lambda: self.step_of(MultiLinear(load() for load in linears), x, norm(), outs))

    def attention(
        self,
        layer: int,
        heads: Heads,
        *,
        bias: bool,
        out_bias: bool,
        norms: bool = False,
        window: int = NO_WINDOW,
    ) -> None:
        module = f"model.layers.{layer}.self_attn"
        counts = {"q": heads.queries, "k": heads.keys, "v": heads.keys}
        q, k, v = (self.buffer(name, count * heads.size) for name, count in counts.items())
        linears = [
            self.tensors.want_linear(f"{module}.{name}_proj", count * heads.size, self.hidden, bias)
            for name, count in counts.items()
        ]
        self.project(
            "q, k, v", self.residual, self.norm(f"model.layers.{layer}.input_layernorm"), linears, [q, k, v]
        )
        q_norm, k_norm = (
            self.norm(f"{module}.{name}_norm", heads.size) if norms else _core.Norm for name in "qk"
        )
        out, scale = self.buffer("attended", q.columns), heads.size**-0.5
        self.cache_shape = _core.CacheShape(self.layers, heads.keys, heads.size, heads.size, False)
        self.add(
            "attention",
            lambda: (
                _core.Attention(layer, heads.queries, window, scale, q, k, v, out, q_norm(), k_norm(), False),
                0,
            ),
        )
        o_proj = self.tensors.want_linear(f"{module}.o_proj", self.hidden, out.columns, out_bias)
        self.project("o", out, _core.Norm, [o_proj], [self.residual])

    def want_mlp(self, modules: Sequence[str], width: int, bias: bool = False) -> Callable[[], GatedMLP]:
        """`modules` are the gate, up and down."""
        shapes = (width, self.hidden), (width, self.hidden), (self.hidden, width)
        linears = [
            self.tensors.want_linear(module, *shape, bias)
            for module, shape in zip(modules, shapes, strict=True)
        ]
        return lambda: GatedMLP(*(load() for load in linears), activation=self._activation)

    def mlp(self, layer: int, *, bias: bool = False) -> None:
        module, width, x = f"model.layers.{layer}", self.settings.size("intermediate_size"), self.residual
        mlp = self.want_mlp([f"{module}.mlp.{name}_proj" for name in ("gate", "up", "down")], width, bias)
        norm = self.norm(f"{module}.post_attention_layernorm")
        self.add("MLP", lambda: self.step_of(mlp(), x, norm(), [x]))

    def finish(self) -> Callable[[], Network]:
        """Adds the embedding and the head, and returns the function that loads the network."""
        tensors, shape = self.tensors, (self.vocab_size, self.hidden)
        is_tied = self.settings.flag("tie_word_embeddings", False) and "lm_head.weight" not in tensors
        embedding, norm = tensors.want_embedding("model.embed_tokens", *shape), self.norm("model.norm")
        head = tensors.want_linear("model.embed_tokens" if is_tied else "lm_head", *shape)

        def load() -> Network:
            table = embedding()
            made, last = [make() for _, make in self._steps], head()
            with _core.DefaultFloatMode():
                frequencies: Any = self.rotary.frequencies.astype(np.float32)
            native = _core.Network(
                workers_of(tensors.team).executor,
                table,
                DTYPE_CODES[table.dtype],
                frequencies,
                self.rotary.factor,
                self.cache_shape,
                list(self._widths.values()),
                [step for step, _ in made],
                norm(),
                last._op,
                choose_light(planner_of(tensors.team).machine()),
                self.pass_rows,
            )
            parts = [Part(kind, size) for (kind, _), (_, size) in zip(self._steps, made, strict=True)]
            parts = [Part("embedding"), *parts, Part("head", self.hold(last._matrices))]
            nbytes = table.nbytes + packed_bytes(self._matrices)
            return Network(native, parts, self._matrices, nbytes, self.vocab_size, self.rotary.context)

        return load
