"""Writes a GGUF file with a few layers of a real model's sizes and random weights, for `tokens.py`.

llama.cpp's converter gives the names and settings. It reads a checkpoint that is all holes.
"""

import argparse
import json
import math
import struct
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

MODELS = {
    "qwen3.5-35b-a3b": {
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 8,
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 256,
    },
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 4, "num_local_experts": 32},
    "gemma-4-26b-a4b": {
        "model_type": "gemma4_text",
        "num_hidden_layers": 6,
        "hidden_size": 2816,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "intermediate_size": 2112,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
        "hidden_size_per_layer_input": 0,
    },
    "llama-8b": {
        "model_type": "llama",
        "num_hidden_layers": 4,
        "num_key_value_heads": 8,
        "intermediate_size": 14336,
    },
}
BLOCK_SCALES = {"Q8_0": 2e-4, "Q4_0": 4e-3, "IQ4_XS": 1e-5}
VOCABULARY = 4096  # so that the layers' time counts, and not the head's


def write_hollow(folder, settings):
    """Writes a checkpoint whose weights take no room on disk, and returns its architecture's name."""
    config = transformers.AutoConfig.for_model(**settings, vocab_size=VOCABULARY)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    header = {}
    end = 0
    for name, value in model.state_dict().items():
        start = end
        end += 2 * value.numel()
        header[name] = {"dtype": "BF16", "shape": list(value.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)
    tokenizer = {"model": {"vocab": [""] * VOCABULARY}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return config.architectures[0]


def random_floats(rng, name, shape):
    values = rng.standard_normal(shape, np.float32) / 30
    if any(word in name for word in ("norm", "scale", "rope")):
        values += 1
    if name.endswith("ssm_a"):  # a rate of decay, which must be negative
        values -= 1
    return values


def random_blocks(rng, kind, block_bytes):
    """A pool of blocks, each with a usual scale and random codes."""
    blocks = rng.integers(0, 256, (100_003, block_bytes), np.uint8)
    if kind == "MXFP4":
        blocks[:, 0] = 120  # the exponent
    else:
        blocks[:, :2] = np.float16([BLOCK_SCALES[kind]]).view(np.uint8)
    if kind == "Q4_0":  # a code of 0 becomes 8, so that the weights' mean is zero
        codes = blocks[:, 2:]
        codes[(codes & 0x0F) == 0] |= 0x08
        codes[(codes & 0xF0) == 0] |= 0x80
    return blocks


def random_tensor(gguf, name, shape, kind):
    """Its data and its type."""
    rng = np.random.default_rng(list(name.encode()))
    if len(shape) == 1 or name.endswith((".bias", "conv1d.weight", "gate_inp.weight")):
        return random_floats(rng, name, shape), gguf.GGMLQuantizationType.F32
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    pool = random_blocks(rng, kind.name, block_bytes)
    blocks = np.resize(pool, (math.prod(shape) // block_weights, block_bytes))
    return blocks.reshape(*shape[:-1], -1), kind


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", help="the folder of llama.cpp's source")
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("type", choices=[*BLOCK_SCALES, "MXFP4"], help="MXFP4 is for experts alone")
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    sys.path[:0] = [args.llama_cpp, f"{args.llama_cpp}/gguf-py"]
    import conversion
    import gguf

    with tempfile.TemporaryDirectory() as folder:
        converter = conversion.get_model_class(write_hollow(Path(folder), MODELS[args.model]))
        converter.set_vocab = converter._set_vocab_none
        converter.no_mtp = True
        model = converter(Path(folder), gguf.LlamaFileType.ALL_F32, args.out)
        model.prepare_tensors()
        model.prepare_metadata(vocab_only=False)
    writer = model.gguf_writer
    shapes = {name: info.shape for name, info in writer.tensors[0].items()}
    writer.tensors = [{}]  # ours take their place
    writer.add_vocab_size(VOCABULARY)
    for name, shape in shapes.items():
        kind = "Q8_0" if args.type == "MXFP4" and "_exps" not in name else args.type
        data, stored = random_tensor(gguf, name, shape, gguf.GGMLQuantizationType[kind])
        writer.add_tensor(name, data, raw_dtype=stored)
    writer.write_header_to_file(args.out)
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
