"""Files that llama.cpp's own converter writes give the logits of their folders."""

import json
import subprocess
import sys

import llama_cpp_source
import pytest
from families import FAMILIES, build, ours
from helpers import ROOT
from reference import assert_same_bits, relative_error

import intelgemm as ig

pytestmark = pytest.mark.thorough

# The converter needs these keys of the makers' files, which transformers does not save.
PUBLISHED = {
    "gemma4_unified_text": {"moe_intermediate_size": None},
    "granitemoehybrid": {"layer_types": ["attention"] * 2, "num_experts_per_tok": 0},
    **{kind: {"mtp_num_hidden_layers": 1} for kind in ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")},
    **{
        kind: {"scoring_func": "sigmoid"}
        for kind in ("deepseek_v3", "deepseek_v32", "glm_moe_dsa", "glm4_moe_lite")
    },
}


@pytest.fixture(scope="module")
def converted(tmp_path_factory, request):
    """Only the families whose tests were selected."""
    ours = (item for item in request.session.items if item.module is request.module)
    families = {item.callspec.params["family"] for item in ours}
    top = tmp_path_factory.mktemp("converted")
    for family in families:
        kind, settings = FAMILIES[family]
        build(kind, settings).save_pretrained(top / family)
        config = json.loads((top / family / "config.json").read_text())
        (top / family / "config.json").write_text(json.dumps(config | PUBLISHED.get(kind, {})))
    converter = [sys.executable, ROOT / "tests/llama_cpp_converter.py", llama_cpp_source.folder()]
    subprocess.run([*converter, *(top / family for family in families)], check=True)
    return top


@pytest.mark.parametrize("family", FAMILIES)
def test_the_same_logits(converted, family):
    """Some numbers pass through float32 on their way, and so differ in the last bit."""
    assert relative_error(ours(converted / f"{family}.gguf"), ours(converted / family)) < 1e-3


@pytest.mark.parametrize(
    ("family", "ours", "theirs"),
    [
        ("granite", "self_attn.k_proj", "attn_k"),  # whose rows the file interleaves
        ("gpt_oss", "mlp.experts.2.up_proj", "ffn_up_exps.2"),
        ("deepseek_v3", "self_attn.kv_b_proj", "attn_kv_b"),
    ],
)
def test_load_gives_the_layers_of_the_folder_under_both_names(converted, family, ours, theirs):
    layers = ig.load(converted / f"{family}.gguf")
    assert layers[f"blk.1.{theirs}"] is layers[f"model.layers.1.{ours}"]
    wanted = ig.load(converted / family)[f"model.layers.1.{ours}"]
    assert_same_bits(layers[f"blk.1.{theirs}"].to_float(), wanted.to_float())
