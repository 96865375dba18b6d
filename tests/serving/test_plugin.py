"""The plugin in a real vLLM server: `./run test -m vllm`."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import models
import pytest
import safetensors.torch
import servers
import torch
import transformers
from helpers import command

import intelgemm.torch

pytestmark = pytest.mark.vllm
PLUGIN = "--quantization=intelgemm", "--enforce-eager"
TWO_RANKS = {"VLLM_CPU_OMP_THREADS_BIND": "0|1"}


@pytest.fixture(scope="module", autouse=True)
def _vllm():
    servers.set_up()


@pytest.fixture(scope="module")
def smollm2():
    return huggingface_hub.snapshot_download(
        models.SMOLLM2, allow_patterns=["*.json", "*.safetensors", "*.txt"]
    )


def check_greedy(client, folder, prompt):
    """Each token is the one that intelgemm.torch takes after the same text, or ties with it."""
    options = {"return_token_ids": True, "ignore_eos": True}
    answer = client.completions.create(
        model="model", prompt=prompt, max_tokens=24, temperature=0, extra_body=options
    )
    tokens = answer.choices[0].token_ids
    with torch.no_grad():
        model = intelgemm.torch.from_pretrained(folder, dtype=torch.float32)
        logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
    shortfall = (logits.amax(-1) - logits[range(24), tokens]) / logits.std(-1)
    assert (shortfall == 0).sum() >= 21, shortfall
    assert shortfall.max() < 0.1, shortfall


def test_smollm2(smollm2, tmp_path):
    def ask(country, **options):
        messages = [{"role": "user", "content": f"What is the capital of {country}?"}]
        return client.chat.completions.create(
            model="model", messages=messages, max_tokens=20, temperature=0, **options
        )

    multiplies = tmp_path / "multiplies"
    multiplies.touch()
    server = servers.serving(smollm2, tmp_path / "log", *PLUGIN, MULTIPLIES_LOG=str(multiplies))
    with server as client, ThreadPoolExecutor(4) as pool:
        multiplies.write_text("")  # of warming up
        pieces = [chunk.choices[0].delta.content or "" for chunk in ask("France", stream=True)]
        assert len(pieces) > 3
        assert "Paris" in "".join(pieces)
        # Each token takes four multiplies in each of 30 layers.
        assert len(multiplies.read_text().split()) >= 4 * 30 * sum(map(bool, pieces))
        capitals = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Spain": "Madrid"}
        for capital, answer in zip(capitals.values(), pool.map(ask, capitals), strict=True):
            assert capital in answer.choices[0].message.content
        check_greedy(
            client, smollm2, transformers.AutoTokenizer.from_pretrained(smollm2).encode("Once upon a time")
        )


@pytest.mark.parametrize(
    ("kind", "w8a8", "ranks"), [("qwen3_moe", False, 1), ("qwen2_moe", False, 2), ("qwen3_moe", True, 2)]
)
def test_a_mixture_of_experts(smollm2, tmp_path, kind, w8a8, ranks):
    sizes = models.SIZES | models.EXPERTS | {"num_experts": 8, "num_key_value_heads": 2, "hidden_size": 256}
    shared = {"shared_expert_intermediate_size": 64} if kind == "qwen2_moe" else {}  # it has biases too
    config = transformers.AutoConfig.for_model(
        kind, **sizes, **shared, mlp_only_layers=[0], norm_topk_prob=True
    )
    folder = tmp_path / "floats"
    models.lively(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    if w8a8:
        assert command("convert", folder, tmp_path / "w8a8").returncode == 0
        folder = tmp_path / "w8a8"
    flags = *PLUGIN, f"--tokenizer={smollm2}", f"--tensor-parallel-size={ranks}"
    with servers.serving(folder, tmp_path / "log", *flags, **(TWO_RANKS if ranks > 1 else {})) as client:
        check_greedy(client, folder, list(range(5, 40)))


def test_a_version_that_does_not_fit():
    code = "from intelgemm.vllm import _config; _config.version = lambda name: '0.99.0'; _config.Config()"
    done = subprocess.run([servers.VENV / "bin/python", "-c", code], capture_output=True, text=True, cwd="/")
    assert "needs vLLM 0.30.x or 0.36.x, and this is 0.99.0" in done.stderr


@pytest.mark.parametrize(
    "settings", [None, {"quant_method": "fp8", "weight_block_size": [128, 128]}], ids=str
)
def test_channel_int8_and_fp8_are_refused(smollm2, tmp_path, settings):
    config = transformers.AutoConfig.for_model("llama", **models.SIZES | {"hidden_size": 256})
    folder = tmp_path / "model"
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    if settings:
        config.quantization_config = settings
        config.save_pretrained(folder)
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors |= {name: tensors[name].to(torch.int8), f"{name}_scale": torch.ones(len(tensors[name]), 1)}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    server = servers.serving(folder, tmp_path / "log", *PLUGIN, f"--tokenizer={smollm2}")
    with pytest.raises(RuntimeError, match="`intelgemm convert` writes that"), server:
        pass


def test_the_original_weights_are_given_back_under_tcmalloc():
    code = """if True:
        import psutil, torch
        from intelgemm.vllm._methods import _free
        layer = torch.nn.Linear(8192, 8192)
        before = psutil.Process().memory_info().rss
        _free(layer, "weight")
        print((before - psutil.Process().memory_info().rss) >> 20)
    """
    variables = os.environ | {"LD_PRELOAD": "libtcmalloc_minimal.so.4"}
    done = subprocess.run(
        [servers.VENV / "bin/python", "-c", code], capture_output=True, text=True, env=variables
    )
    if "cannot be preloaded" in done.stderr:
        pytest.skip("it needs libtcmalloc-minimal4")
    assert int(done.stdout.split()[-1]) > 230
