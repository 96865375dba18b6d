"""How fast a decoder loads, from the page cache, and how much of that its caller does alone.

`formats` loads a layer with experts of DeepSeek-R1's size from each format. `tensors` loads R1's 90,000
tensors, made tiny. `model` loads a model, which may be a prepared one.
"""

import argparse
import json
import os
import tempfile
import time
import warnings
from functools import cache, partial
from pathlib import Path
from statistics import median

import gguf
import ml_dtypes
import numpy as np

import intelgemm as ig
from intelgemm._base.progress import no_bar
from intelgemm._bench.models import MODELS
from intelgemm._files.writing import write_arrays
from intelgemm._layers.options import LayerOptions
from intelgemm._models.opening import open_checkpoint
from intelgemm._models.registry import declare, text_settings
from intelgemm._models.writing import Preparation
from intelgemm._weights.parameters import Vector

EXPERTS = 32
SIZES = {"hidden_size": 7168, "intermediate_size": 2048, "vocab_size": 256, "num_hidden_layers": 1}
MIXTURE = SIZES | {"model_type": "mixtral", "num_local_experts": EXPERTS, "num_experts_per_tok": 2}
MIXTURE |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
TINY = {"hidden_size": 64, "intermediate_size": 128, "moe_intermediate_size": 32, "vocab_size": 256}
TINY |= {"q_lora_rank": 32, "kv_lora_rank": 64, "num_attention_heads": 4, "num_key_value_heads": 4}
RANDOM = np.random.default_rng(0)


def floats(*shape):
    return (RANDOM.random(shape, np.float32) - 0.5) / 20


def words(*shape):
    return RANDOM.integers(-(2**31), 2**31, shape, np.int32)


def scales(*shape, dtype=np.float16):
    return np.full(shape, 1e-3, dtype)


def fp8(oc, ic):
    values = (floats(oc, ic) * 8000).astype(ml_dtypes.float8_e4m3fn)
    return {"weight": values, "weight_scale_inv": scales(-(-oc // 128), -(-ic // 128), dtype=np.float32)}


def packed(oc, ic, bits, group_size=None):
    grid = scales(oc, ic // (group_size or ic))
    return {
        "weight_packed": words(oc, ic * bits // 32),
        "weight_scale": grid,
        "weight_shape": np.array([oc, ic]),
    }


def transposed(oc, ic, is_awq):
    values = words(ic, oc // 8) if is_awq else words(ic // 8, oc)
    return {"qweight": values, "qzeros": words(ic // 128, oc // 8), "scales": scales(ic // 128, oc)}


def nvfp4(oc, ic):
    grid = np.ones((oc, ic // 16), ml_dtypes.float8_e4m3fn)
    return {"weight": words(oc, ic // 8).view(np.uint8), "weight_scale": grid, "weight_scale_2": scales(1)}


W4A16 = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}}
# A matrix's tensors by their last names, and the quantization settings.
ENCODINGS = {
    "bfloat16": (lambda oc, ic: {"weight": floats(oc, ic).astype(ml_dtypes.bfloat16)}, {}),
    "FP8": (fp8, {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    "converted int8": (partial(packed, bits=8), {}),
    "W4A16": (partial(packed, bits=4, group_size=32), {"config_groups": {"all": W4A16}}),
    "GPTQ": (
        partial(transposed, is_awq=False),
        {"quant_method": "gptq", "format": "gptq_v2", "group_size": 128},
    ),
    "AWQ": (partial(transposed, is_awq=True), {"quant_method": "awq", "group_size": 128}),
    "NVFP4": (nvfp4, {}),
}
GGUF_TYPES = "Q8_0", "Q4_K", "IQ2_XXS"


def tensors_of(config, encode):
    """All matrices of one shape have the same values."""
    encode = cache(encode)
    tensors = {}
    for each in declare(text_settings("the benchmark", config)).parameters():
        if isinstance(each, Vector):
            tensors[each.name] = 1 + floats(*each.shape)
        elif ".experts." in each.module:
            tensors |= {f"{each.module}.{part}": values for part, values in encode(each.oc, each.ic).items()}
        else:
            tensors[f"{each.module}.weight"] = floats(each.oc, each.ic)
    return tensors


def write_folder(folder, config, encoding):
    encode, settings = ENCODINGS[encoding]
    write_arrays(folder / "model.safetensors", tensors_of(config, encode))
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder


def write_prepared(folder):
    source = open_checkpoint(write_folder(folder, MIXTURE, "FP8"))
    Preparation(source, folder / "prepared", LayerOptions(ig.Team(), "int8+")).write(None, no_bar)
    return folder / "prepared"


def write_gguf(folder, name):
    kind = gguf.GGMLQuantizationType[name]
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama")
    keys = {"block_count": 1, "embedding_length": 7168, "feed_forward_length": 2048, "key_length": 64}
    for key, value in (keys | {"head_count": 2, "expert_count": EXPERTS, "expert_used_count": 2}).items():
        getattr(writer, f"add_{key}")(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    for tensor, values in tensors_of(MIXTURE, lambda oc, ic: {}).items():
        writer.add_tensor(names.get_name(tensor, [".weight"]), values)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = RANDOM.integers(0, 256, (2048 * 7168 // weights, size), np.uint8)
    blocks[:, :4] = np.float16([1e-4, 1e-4]).view(np.uint8)  # a block starts with one or two scales
    for matrix, oc in {"gate": 2048, "up": 2048, "down": 7168}.items():
        stack = np.stack([blocks.reshape(oc, -1)] * EXPERTS)
        writer.add_tensor(f"blk.0.ffn_{matrix}_exps.weight", stack, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder


def seconds_to_load(source, team, bits=None):
    """The medians of the time on the clock, and of the calling thread's own."""
    turns = []
    os.sync()
    for _ in range(3):
        for path in filter(Path.is_file, source.iterdir()):  # loading drops them from the page cache
            with path.open("rb") as file:
                while file.read(1 << 24):
                    pass
        start = time.perf_counter(), time.thread_time()
        net = ig.Decoder.load(source, team=team, bits=bits)
        turns.append((time.perf_counter() - start[0], time.thread_time() - start[1]))
        del net
    return map(median, zip(*turns, strict=True))


def formats(team, wanted, bits):
    writers = {name: partial(write_folder, config=MIXTURE, encoding=name) for name in ENCODINGS}
    writers |= {name: partial(write_gguf, name=name) for name in GGUF_TYPES} | {"prepared": write_prepared}
    weights = EXPERTS * 3 * 2048 * 7168
    for name in wanted or writers:
        with tempfile.TemporaryDirectory() as folder:
            whole, caller = seconds_to_load(writers[name](Path(folder)), team, bits)
        each_core = whole * len(team.cpus) / weights * 1e9
        alone = caller / weights * 1e9
        print(f"{name}: {each_core:.2f} ns a weight on each core, and {alone:.3f} by the caller")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["formats", "tensors", "model"])
    parser.add_argument("names", nargs="*", help="some of the formats, or the model's folder")
    parser.add_argument("--bits", type=int)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    team = ig.Team(runtime="native")
    if args.what == "formats":
        return formats(team, args.names, args.bits)
    with tempfile.TemporaryDirectory() as folder:
        config = MODELS["deepseek-r1"] | TINY
        source = Path(*args.names) if args.what == "model" else write_folder(Path(folder), config, "FP8")
        whole, caller = seconds_to_load(source, team, args.bits)
    print(f"{whole:.2f} s, of which {caller:.2f} by the caller")


if __name__ == "__main__":
    main()
