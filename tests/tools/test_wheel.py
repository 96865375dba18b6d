"""`./run wheel`, and its wheel where there is no compiler."""

import subprocess
import sys

import pytest
from helpers import ROOT

import intelgemm as ig

SCRIPT = """
import shutil, numpy as np, intelgemm as ig
assert not any(map(shutil.which, ["cc", "c++", "gcc", "g++", "clang"]))
assert "site-packages" in ig.__file__
print(ig.isas(), round(float(ig.Linear(np.ones((16, 64), np.float32))(np.ones((1, 64), np.float32))[0, 0])))
"""


@pytest.mark.slow
def test_the_wheel_runs_without_a_compiler(tmp_path):
    subprocess.run([ROOT / "run", "wheel", tmp_path], check=True)
    (wheel,) = tmp_path.glob("intelgemm-*-manylinux*.whl")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    programs = tmp_path / "venv/bin"
    subprocess.run([programs / "pip", "install", "--quiet", "--only-binary=:all:", wheel], check=True)

    def output_of(*line):
        return subprocess.check_output(line, env={"PATH": str(programs)}, cwd=tmp_path, text=True)

    assert output_of("python", "-c", SCRIPT) == f"{ig.isas()} 64\n"
    assert "huge pages" in output_of("intelgemm", "info")
