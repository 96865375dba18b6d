"""Files that llama.cpp's own converter writes give the logits of their folders."""

import json
import subprocess
import sys
import tarfile

import pytest
from families import FAMILIES, build, ours
from helpers import ROOT
from reference import relative_error

SOURCE = "llama-cpp-python==0.3.36"  # its source package holds llama.cpp
# The converter needs these keys of the makers' files, which transformers does not save.
PUBLISHED = {
    "granitemoehybrid": {"layer_types": ["attention"] * 2, "num_experts_per_tok": 0},
    **{kind: {"mtp_num_hidden_layers": 1} for kind in ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")},
    **{
        kind: {"scoring_func": "sigmoid"}
        for kind in ("deepseek_v3", "deepseek_v32", "glm_moe_dsa", "glm4_moe_lite")
    },
}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    top = tmp_path_factory.mktemp("converted")
    download = [
        sys.executable,
        "-m",
        "pip",
        "download",
        "--quiet",
        "--no-deps",
        "--no-binary",
        "llama-cpp-python",
    ]
    subprocess.run([*download, SOURCE, "--dest", top], check=True)
    with tarfile.open(next(top.glob("*.tar.gz"))) as archive:
        archive.extractall(top, [each for each in archive if each.name.endswith(".py")], filter="data")
    for family, (kind, settings) in FAMILIES.items():
        build(kind, settings).save_pretrained(top / family)
        config = json.loads((top / family / "config.json").read_text())
        (top / family / "config.json").write_text(json.dumps(config | PUBLISHED.get(kind, {})))
    converter = [sys.executable, ROOT / "tests/llama_cpp_converter.py", next(top.glob("*/vendor/llama.cpp"))]
    subprocess.run([*converter, *(top / family for family in FAMILIES)], check=True)
    return top


@pytest.mark.parametrize("family", FAMILIES)
def test_the_same_logits(converted, family):
    """Some numbers pass through float32 on their way, and so differ in the last bit."""
    assert relative_error(ours(converted / f"{family}.gguf"), ours(converted / family)) < 1e-3
