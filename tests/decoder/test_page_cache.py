"""Loading a decoder leaves its checkpoint out of the page cache."""

import ctypes
import mmap
import os
from contextlib import nullcontext

import networks
import numpy as np
import pytest

from intelgemm._files.tensors import drop_from_page_cache
from intelgemm._layers.options import LayerOptions
from intelgemm._models import loading
from intelgemm._models.opening import open_checkpoint
from intelgemm._weights import packing


def cached_share(path):
    pages = np.memmap(path, np.uint8, "r")
    resident = np.zeros(-(-len(pages) // mmap.PAGESIZE), np.uint8)
    arguments = (
        ctypes.c_void_p(pages.ctypes.data),
        ctypes.c_size_t(len(pages)),
        ctypes.c_void_p(resident.ctypes.data),
    )
    assert ctypes.CDLL(None).mincore(*arguments) == 0
    return (resident & 1).mean()


def test_during_and_after_loading(tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "BATCH_WEIGHTS_FOR_A_THREAD", 1 << 20)
    monkeypatch.setattr(packing, "_MOST_QUEUED", 4)
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 16}
    file = networks.write(tmp_path, networks.CONFIG | sizes) / "model.safetensors"
    with file.open("rb") as opened:
        os.fsync(opened.fileno())
    drop_from_page_cache(file)
    if cached_share(file) > 0:
        pytest.skip("this file system keeps its files in memory")
    shares = []

    def bar(total):
        return nullcontext(lambda name: shares.append(cached_share(file)))

    checkpoint = open_checkpoint(tmp_path)
    loading.load_network(loading.declaration_of(checkpoint), checkpoint, LayerOptions(None), bar)
    assert 0 < max(shares) < 0.5
    assert cached_share(file) == 0
