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

_QWEN = {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256}
_GEMMA = {"hidden_size": 2816, "num_attention_heads": 16, "num_key_value_heads": 8, "intermediate_size": 2112}
_GEMMA |= {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
_GEMMA |= {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "hidden_size_per_layer_input": 0}
MODELS = {
    "qwen3.5-35b-a3b": ("qwen3_5_moe_text", _QWEN | {"num_hidden_layers": 8}),
    "gpt-oss-20b": ("gpt_oss", {"num_hidden_layers": 4, "num_local_experts": 32}),
    "gemma-4-26b-a4b": ("gemma4_text", _GEMMA | {"num_hidden_layers": 6, "sliding_window": 1024}),
    "llama-8b": ("llama", {"num_hidden_layers": 4, "num_key_value_heads": 8, "intermediate_size": 14336}),
}
VOCABULARY = 4096  # so that the layers' time counts, and not the head's


def write_hollow(folder, kind, sizes):
    config = transformers.AutoConfig.for_model(kind, vocab_size=VOCABULARY, **sizes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    header, end = {}, 0
    for name, value in model.state_dict().items():
        start, end = end, end + 2 * value.numel()
        header[name] = {"dtype": "BF16", "shape": list(value.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)
    (folder / "tokenizer.json").write_text(
        json.dumps({"model": {"vocab": [""] * VOCABULARY}, "added_tokens": []})
    )
    return config.architectures[0]


def random_tensor(gguf, name, shape, kind):
    """Its data and its type."""
    rng, types = np.random.default_rng(list(name.encode())), gguf.GGMLQuantizationType
    if len(shape) == 1 or name.endswith((".bias", "conv1d.weight", "gate_inp.weight")):
        values = rng.standard_normal(shape, np.float32) / 30
        return values + any(word in name for word in ("norm", "scale", "rope")) - name.endswith(
            "ssm_a"
        ), types.F32
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (100_003, size), np.uint8)
    if kind == types.MXFP4:
        blocks[:, 0] = 120
    else:
        blocks[:, :2] = np.float16([{"Q4_0": 4e-3, "IQ4_XS": 1e-5}.get(kind.name, 2e-4)]).view(np.uint8)
    if kind == types.Q4_0:  # no code is 0, so that the weights' mean is zero
        blocks[:, 2:] |= 8 * (blocks[:, 2:] & 15 == 0).view(np.uint8) | 128 * (blocks[:, 2:] < 16).view(
            np.uint8
        )
    return np.resize(blocks, (math.prod(shape) // weights, size)).reshape(*shape[:-1], -1), kind


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", help="the folder of llama.cpp's source")
    parser.add_argument("model", choices=MODELS)
    parser.add_argument(
        "type", choices=["Q8_0", "Q4_0", "IQ4_XS", "MXFP4"], help="MXFP4 is for experts alone"
    )
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    sys.path[:0] = [args.llama_cpp, f"{args.llama_cpp}/gguf-py"]
    import conversion
    import gguf

    with tempfile.TemporaryDirectory() as folder:
        converter = conversion.get_model_class(write_hollow(Path(folder), *MODELS[args.model]))
        converter.set_vocab, converter.no_mtp = converter._set_vocab_none, True
        model = converter(Path(folder), gguf.LlamaFileType.ALL_F32, args.out)
        model.prepare_tensors()
        model.prepare_metadata(vocab_only=False)
    writer = model.gguf_writer
    shapes, writer.tensors = {name: info.shape for name, info in writer.tensors[0].items()}, [{}]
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
