"""The count of AMX's loops in bench/amx."""

import json
import subprocess
import sys

import pytest
from helpers import ROOT

import intelgemm as ig


@pytest.mark.slow
@pytest.mark.skipif("avx2" not in ig.isas(), reason="it runs the instructions of AVX2")
def test_the_tiles_are_fed():
    rates = json.loads(subprocess.check_output([sys.executable, ROOT / "bench/amx/count.py", "--json"]))
    assert 550 < rates["int8, with no lists"]["256"] < 1024
    assert rates["int8, rotated"]["64"] > 0.9 * rates["int8, with no lists"]["64"]
    assert rates["Attention, heads of 128"]["64"] > 130
