"""Every reader of users' files takes any bytes, within limits of time and memory."""

import json
import re
import subprocess
import sys

import models
import networks
import numpy as np
import pytest
from core_build import ON_X86
from helpers import TESTS, run_python
from reference import F32, random_rows
from safetensors.numpy import save

from intelgemm._bench.models import MODELS

pytestmark = [pytest.mark.thorough, pytest.mark.skipif(not ON_X86, reason="atheris is built for x86-64")]


def seeds(target, folder):
    int8, scale = np.ones((4, 8), np.int8), np.ones((4, 1), F32)
    if target == "gguf":
        tensors = {
            "blk.0.attn_q.weight": random_rows(4, 32, F32),
            "blk.0.ffn_up_exps.weight": random_rows(4, 32, F32).reshape(2, 2, 32),
        }
        models.gguf_file(folder / "made", "llama", tensors, head_count=1, token_list=["a"])
        tensors = {"token_embd.weight": random_rows(2, 32, F32)}
        for kind, model in (("Q4_1", "gpt2"), ("Q5_0", "llama"), ("MXFP4", "llama")):
            vocabulary = {"token_list": ["a", "aa"], "token_scores": [0.0, 1.0], "tokenizer_pre": "gpt-2"}
            models.gguf_file(folder / kind, "qwen3", tensors, kind, tokenizer_model=model, **vocabulary)
        return []
    words, halves = np.ones((32, 8), np.int32), np.ones((1, 8), np.float16)
    zeros = {"a.qzeros": words[:1, :1].copy(), "a.scales": halves}
    stacks = {"experts.gate_up_proj": int8.reshape(2, 4, 4), "experts.down_proj": int8[:2].reshape(2, 4, 2)}
    return {
        "safetensors": [
            save(
                {
                    "a.weight": int8,
                    "a.weight_scale": scale,
                    "a.weight_zero_point": int8[:, :1].copy(),
                    "a.bias": scale[:, 0],
                }
            ),
            save(
                {
                    "a.weight_packed": int8.view(np.int32),
                    "a.weight_shape": np.array([4, 8]),
                    "a.weight_scale": scale,
                }
            ),
            save(
                {
                    "a.weight": int8,
                    "a.SCB": scale[:, 0],
                    "a.weight_format": np.array(0, np.uint8),
                    "c_fc.weight": scale,
                }
            ),
        ],
        "low-bit": [
            b"\0" + save(zeros | {"a.qweight": words[:4], "a.g_idx": np.zeros(32, np.int32)}),
            b"\2" + save(zeros | {"a.qweight": words[:, :1].copy()}),
            b"\0"
            + save(
                {
                    "a.weight_packed": words[:4],
                    "a.weight_shape": np.array([4, 64]),
                    "a.weight_scale": np.ones((4, 2), F32),
                }
            ),
            b"\0" + save(stacks | {f"{name}_scale": scale[:2, 0].copy() for name in stacks}),
        ],
        "decoder": [json.dumps(networks.LATENT | {"rope_scaling": {"type": "yarn", "factor": 4}}).encode()],
        "shapes": [b'mb1ic2oc3\n1x2:2x3_n"a"\n', b'sep=;\nmb;ic;oc;shape\n1;"7.168";3;x # y\n'],
        "tuning": [(TESTS / "data/tuning-v1.json").read_bytes()],
        "sysfs": [b"0-42,256-298\n"],
        "report": [(TESTS / "data/roofline-v1.json").read_bytes()],
        "config": [json.dumps(config).encode() for config in MODELS.values()],
    }[target]


@pytest.mark.parametrize("limit", ["-runs=3000", pytest.param("-max_total_time=40", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "target", ["safetensors", "gguf", "low-bit", "decoder", "shapes", "tuning", "sysfs", "report", "config"]
)
def test_fuzzing(target, limit, tmp_path):
    (corpus := tmp_path / "corpus").mkdir()
    for index, seed in enumerate(seeds(target, corpus)):
        (corpus / str(index)).write_bytes(seed)
    strict = ["-Werror::RuntimeWarning"] if "time" in limit else []  # the long run minds NumPy's warnings too
    flags = [
        limit,
        "-seed=1",
        "-timeout=60",
        "-malloc_limit_mb=300",
        "-rss_limit_mb=1024",
        f"-artifact_prefix={tmp_path}/",
    ]
    done = subprocess.run(
        [sys.executable, *strict, TESTS / "fuzz.py", target, corpus, *flags],
        capture_output=True,
        text=True,
        errors="replace",
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-1500:]
    assert re.search(r"Done \d+ runs", done.stderr)


@pytest.mark.parametrize(("megabytes", "passes"), [(300, True), (10, False)])
def test_the_memory_limit_is_the_fuzzers_own(tmp_path, megabytes, passes):
    line = [sys.executable, str(TESTS / "fuzz.py"), "sysfs", str(tmp_path), "-max_total_time=2"]
    line += [f"-rss_limit_mb={megabytes}", f"-artifact_prefix={tmp_path}/"]
    code = f"""
        import subprocess
        held = b"x" * (400 << 20)
        done = subprocess.run({line}, capture_output=True)
        print(done.returncode == 0, b"out-of-memory" in done.stderr)
    """
    assert run_python(code) == f"{passes} {not passes}"
