"""Checks on this CPU that every kernel family gives the same bits."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product

import numpy as np

from intelgemm._base.checks import PLANES, Json
from intelgemm._bench import timing
from intelgemm._bench.random_weights import RandomWeights
from intelgemm._bench.report.data import BitCheck
from intelgemm._layers.dtypes import Array
from intelgemm._layers.linear import Linear
from intelgemm._layers.options import LayerOptions
from intelgemm._layers.team import Team
from intelgemm._machine.cpu import isas
from intelgemm._planning.precision import Precision
from intelgemm._weights.recipe import FAST

_ROWS = 1, 4, 16, 40  # each takes other loops
_PROMPT = 70  # which fills more than one block of a cache
_SIZES = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 192, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4}
_DENSE = _SIZES | {"model_type": "llama", "num_key_value_heads": 2}
_LATENT = _SIZES | {"model_type": "deepseek_v3", "q_lora_rank": 64, "kv_lora_rank": 128}
_LATENT |= {"first_k_dense_replace": 1, "n_routed_experts": 16, "moe_intermediate_size": 64}
_RECURRENT = _SIZES | {"model_type": "qwen3_5_text", "full_attention_interval": 2, "head_dim": 64}
_RECURRENT |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}


@contextmanager
def forcing(isa: str) -> Iterator[None]:
    """Layers and decoders that are made within it use this family."""
    before = os.environ.get("INTELGEMM_ISA")
    os.environ["INTELGEMM_ISA"] = isa
    try:
        yield
    finally:
        if before is None:
            del os.environ["INTELGEMM_ISA"]
        else:
            os.environ["INTELGEMM_ISA"] = before


def _of_layers(bits: int, team: Team) -> Iterator[Array]:
    weight = timing.random_rows(200, 1000)
    for activations, rows in product(PLANES, _ROWS):
        x = np.random.default_rng(rows).standard_t(3, (rows, 1000)).astype(np.float32)  # it has outliers
        yield Linear(weight, team=team, activations=activations, bits=bits)(x)


def _of_a_decoder(config: Json, precision: Precision, team: Team) -> Iterator[Array]:
    net = RandomWeights(LayerOptions(team, FAST, precision)).decoder(config)
    cache = net.new_cache()
    yield net(range(_PROMPT), cache, all_logits=True)
    yield net([1], cache)
    yield net([2, 3, 4], cache, all_logits=True)


CASES: dict[str, Callable[[Team], Iterator[Array]]] = {
    "int8 layers": partial(_of_layers, 8),
    "layers with groups": partial(_of_layers, 4),
    "a dense decoder": partial(_of_a_decoder, _DENSE, Precision()),
    "a decoder with levels": partial(_of_a_decoder, _DENSE, Precision(4)),
    "a decoder with groups": partial(_of_a_decoder, _DENSE, Precision(4, 32)),
    "latent attention and experts": partial(_of_a_decoder, _LATENT, Precision()),
    "the delta rule": partial(_of_a_decoder, _RECURRENT, Precision()),
}


def _digest(case: str, isa: str, team: Team) -> bytes:
    with forcing(isa):
        return hashlib.sha256(b"".join(result.tobytes() for result in CASES[case](team))).digest()


def check(team: Team) -> list[BitCheck]:
    """Compares each family that can run here with `portable`, which is plain C++."""
    wanted = {case: _digest(case, "portable", team) for case in CASES}
    return [
        BitCheck(isa=isa, case=case, is_same=_digest(case, isa, team) == wanted[case])
        for isa, case in product(isas(), CASES)
        if isa != "portable"
    ]
