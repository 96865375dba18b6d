"""Look-ahead really reads the next layer. Its pages are dropped, so any read of them shows."""

import ctypes
import mmap
import time

import numpy as np
import pytest
from helpers import forced
from reference import random_rows, random_weights

import intelgemm as ig
from intelgemm._layers.linear import matrix_of

LIBC = ctypes.CDLL(None)
HUGE_PAGE = 2 << 20
X = random_rows(1, 2048)


class Watched:
    """The whole huge pages of a layer of 16 MB."""

    def __init__(self, layer):
        ((address, size),) = matrix_of(layer).ranges()
        start = address + -address % HUGE_PAGE
        self.pages = (
            ctypes.c_void_p(start),
            ctypes.c_size_t((address + size - start) // HUGE_PAGE * HUGE_PAGE),
        )

    def drop(self):
        assert LIBC.madvise(*self.pages, mmap.MADV_DONTNEED) == 0

    def is_read_within(self, seconds, action):
        """`action` is repeated, as a worker that is kept from its core may miss one turn."""
        resident = np.zeros(self.pages[1].value // mmap.PAGESIZE, np.uint8)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            action()
            time.sleep(0.02)
            assert LIBC.mincore(*self.pages, ctypes.c_void_p(resident.ctypes.data)) == 0
            if (resident & 1).any():
                return True
        return False


def layers(lookahead):
    team = ig.Team(cpus=ig.Team(1).cpus * 4, lookahead=lookahead)
    return [
        forced(ig.Linear.from_int8(*random_weights(oc, 2048), team=team), 1, threads=4) for oc in (64, 8192)
    ]


@pytest.mark.parametrize("lookahead", [True, False])
def test_the_layer_that_came_next_is_loaded(lookahead):
    first, second = layers(lookahead)
    watched = Watched(second)

    def learn_the_order_and_stop_halfway():
        for layer in [first, second] * 3:
            layer(X)
        watched.drop()
        first(X)

    assert watched.is_read_within(30 if lookahead else 0.3, learn_the_order_and_stop_halfway) == lookahead


def test_prefetch_loads_the_layer():
    _, layer = layers(False)
    watched = Watched(layer)
    watched.drop()
    assert not watched.is_read_within(0.1, lambda: None)
    assert watched.is_read_within(30, layer.prefetch)


def test_a_shared_expert_is_loaded():
    first, wide = layers(True)
    down = ig.Linear.from_int8(*random_weights(16, 8192), team=first.team)
    moe = ig.MoE([ig.GatedMLP(wide, wide, down)], ig.GatedMLP(wide, wide, down))
    watched = Watched(wide)

    def learn_the_order_and_stop_halfway():
        for _ in range(3):
            first(X)
            moe(X, np.array([[-1]]), np.float32([[0]]))
        watched.drop()
        first(X)

    assert watched.is_read_within(30, learn_the_order_and_stop_halfway)
