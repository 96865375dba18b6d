"""Two gloo ranks on loopback, launched by torchrun."""

import socket
import subprocess
import sys

import pytest
from helpers import TESTS, environment
from reference import F32, random_rows
from safetensors.numpy import save_file

pytestmark = pytest.mark.thorough


def test_two_ranks(tmp_path):
    file = tmp_path / "model.safetensors"
    save_file(
        {"layer.weight": random_rows(515, 515, F32), "layer.bias": random_rows(1, 515, F32)[0] * 9}, file
    )
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    done = subprocess.run(
        [*launch, TESTS / "adapters/two_ranks.py", file],
        env=environment(GLOO_SOCKET_IFNAME="lo"),
        capture_output=True,
        text=True,
        timeout=300,
    )
    print(done.stdout)
    assert done.returncode == 0, done.stderr[-4000:]
    assert done.stdout.count("holds") == 2
