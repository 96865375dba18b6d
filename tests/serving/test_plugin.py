"""The plugin in a real vLLM server: `./run test -m vllm`."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import hosts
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


def greedy_tokens(client, prompt):
    options = {"return_token_ids": True, "ignore_eos": True}
    answer = client.completions.create(
        model="model", prompt=prompt, max_tokens=24, temperature=0, extra_body=options, timeout=60
    )
    return answer.choices[0].token_ids


def in_vllms_python(code, **variables):
    line = [servers.VENV / "bin/python", "-c", code]
    environment = os.environ | servers.VARIABLES | variables
    return subprocess.run(line, capture_output=True, text=True, cwd="/", env=environment)


def check_greedy(client, folder, prompt):
    """Each token is the one that intelgemm.torch takes after the same text, or ties with it."""
    tokens = greedy_tokens(client, prompt)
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
    server = servers.serving(
        smollm2,
        tmp_path / "log",
        *PLUGIN,
        MULTIPLIES_LOG=str(multiplies),
        PACKING_LOG=str(tmp_path / "packing"),
    )
    with server as client, ThreadPoolExecutor(4) as pool:
        # No other layer's floats are in memory while one is packed.
        assert set((tmp_path / "packing").read_text().splitlines()) == {f"0 {4 * 30}"}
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


@pytest.fixture(scope="module")
def deepseek(smollm2, tmp_path_factory):
    """The folder of a small one in floats, and the same as int8. vLLM's CPU backend needs R1's latents."""
    sizes = models.SIZES | {"hidden_size": 256, "num_key_value_heads": 4, "first_k_dense_replace": 1}
    sizes |= {"q_lora_rank": 64, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32}
    sizes |= {"v_head_dim": 32, "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    sizes |= {"n_group": 2, "topk_group": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    config = transformers.AutoConfig.for_model("deepseek_v3", **sizes)
    top = tmp_path_factory.mktemp("deepseek")
    torch.manual_seed(0)
    models.lively(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(top / "floats")
    assert command("convert", top / "floats", top / "w8a8").returncode == 0
    return top


@pytest.mark.parametrize(("kind", "parallelism"), [("floats", "tensor"), ("w8a8", "pipeline")])
def test_two_hosts_give_the_tokens_of_one(smollm2, deepseek, tmp_path, kind, parallelism):
    flags = *PLUGIN, f"--tokenizer={smollm2}"
    prompt = list(range(5, 40))
    with servers.serving(deepseek / kind, tmp_path / "log", *flags) as client:
        check_greedy(client, deepseek / kind, prompt)
        wanted = greedy_tokens(client, prompt)
    with (
        hosts.two_hosts() as both,
        servers.serving_on(
            both, deepseek / kind, tmp_path, *flags, f"--{parallelism}-parallel-size=2"
        ) as client,
    ):
        before = both[1].received_bytes()
        assert greedy_tokens(client, prompt) == wanted
        assert both[1].received_bytes() - before > 4 * 256 * len(prompt)  # the hidden states


@pytest.mark.parametrize(
    ("version", "words"),
    [("0.29.0", "needs vLLM 0.30 to 0.39"), ("0.99.0", "this is 0.99.0"), ("0.37.1+cpu", "newer than any")],
)
def test_a_version_that_does_not_fit(version, words):
    code = f"from intelgemm.vllm import _config; _config.version = lambda name: '{version}'; _config.Config()"
    assert words in in_vllms_python(code).stderr


def test_the_checkpoints_names_follow_vllms_renaming():
    code = """if True:
        from vllm.model_executor.models.utils import WeightsMapper
        from intelgemm.vllm._config import Config
        weights = {"num_bits": 8, "type": "int", "strategy": "channel"}
        config = Config({
            "quant_method": "compressed-tensors",
            "format": "int-quantized",
            "config_groups": {"all": {"targets": ["Linear"], "weights": weights}},
            "ignore": ["model.language_model.layers.0.mlp.down_proj"],
        })
        renamed = {"model.language_model.": "language_model.model."}
        config.apply_vllm_mapper(WeightsMapper(orig_to_new_prefix=renamed))
        print([bool(config._stored_as(f"language_model.model.layers.{n}.mlp.down_proj")) for n in (0, 1)])
    """
    done = in_vllms_python(code)
    assert "[False, True]" in done.stdout, done.stderr


def test_a_missing_tensor_is_refused(smollm2, tmp_path):
    config = transformers.AutoConfig.for_model("llama", **models.SIZES | {"hidden_size": 256})
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "model")
    tensors = safetensors.torch.load_file(tmp_path / "model/model.safetensors")
    del tensors["model.layers.1.self_attn.k_proj.weight"]
    safetensors.torch.save_file(tensors, tmp_path / "model/model.safetensors")
    server = servers.serving(tmp_path / "model", tmp_path / "log", *PLUGIN, f"--tokenizer={smollm2}")
    with pytest.raises(RuntimeError, match=r"weights of model\.layers\.1\.self_attn\.qkv_proj"), server:
        pass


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
        from intelgemm.vllm import _loading
        layer = torch.nn.Linear(8192, 8192)
        before = psutil.Process().memory_info().rss
        _loading.replace(layer, "weight", torch.empty(0))
        _loading.give_memory_back()
        print((before - psutil.Process().memory_info().rss) >> 20)
    """
    done = in_vllms_python(code, LD_PRELOAD="libtcmalloc_minimal.so.4")
    if "cannot be preloaded" in done.stderr:
        pytest.skip("it needs libtcmalloc-minimal4")
    assert int(done.stdout.split()[-1]) > 230
