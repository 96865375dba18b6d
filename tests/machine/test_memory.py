"""Weights take about a byte each, and give it back."""

import numpy as np
import pytest
import reference as ref
from helpers import run_python
from reference import assert_same_bits, random_rows, random_weights

import intelgemm as ig


@pytest.mark.parametrize(("ic", "oc"), [(7168, 704), (352, 7168)])
def test_a_headline_layer_holds_a_byte_a_weight_until_it_is_freed(ic, oc):
    code = f"""
        import intelgemm as ig
        from helpers import resident_bytes
        from reference import random_weights
        weights = random_weights({oc}, {ic})
        first, before = ig.Linear.from_int8(*weights), resident_bytes()
        layers = [ig.Linear.from_int8(*weights) for _ in range(100)]
        held = resident_bytes() - before
        del layers[:-1]
        print(first.nbytes, held / 100, resident_bytes() - before)
    """
    nbytes, held, left = map(float, run_python(code).split())
    assert ic * oc < nbytes <= 1.05 * ic * oc
    assert 0.95 * ic * oc < held <= 1.05 * ic * oc
    assert left < 16 << 20


def test_layers_survive_their_neighbours_coming_and_going():
    rng = np.random.default_rng(0)
    live = []
    for seed in range(150):
        weights = random_weights(int(rng.integers(1, 1500)), int(rng.integers(1, 3000)), seed)
        x = random_rows(1, weights[0].shape[1])
        live.append((ig.Linear.from_int8(*weights), x, ref.linear(x, *weights)))
        if len(live) > 12:
            live.pop(int(rng.integers(len(live))))
        for layer, x, want in live:
            assert_same_bits(layer(x), want)


def test_placement_counts_every_byte():
    layer = ig.Linear.from_int8(*random_weights(300, 1000))
    assert sum(layer.placement().values()) == layer.nbytes


def test_scratch_does_not_grow_with_the_batch():
    code = """
        import numpy as np, intelgemm as ig
        from helpers import resident_bytes
        layer = ig.Linear(np.ones((16, 1024), "f"))
        x, out = np.ones((100_000, 1024), "e"), np.ones((100_000, 16), "e")
        before = resident_bytes()
        layer(x, out=out)
        print(resident_bytes() - before, (out == 1024).all())
    """
    growth, right = run_python(code).split()
    assert int(growth) < 16 << 20
    assert right == "True"
