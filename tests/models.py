"""Small random models, and checkpoints of them written by each format's own library."""

import json

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

SMOLLM2, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
SIZES = {
    "vocab_size": 300,
    "hidden_size": 192,
    "intermediate_size": 320,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
EXPERTS = {"moe_intermediate_size": 96, "num_experts_per_tok": 2}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SIZES, num_key_value_heads=2, attention_bias=True),
    "tied": lambda: transformers.LlamaConfig(**SIZES, tie_word_embeddings=True),
    "gpt2": lambda: transformers.GPT2Config(
        vocab_size=300, n_embd=96, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0
    ),
    "qwen3_moe": lambda: transformers.Qwen3MoeConfig(
        **SIZES, **EXPERTS, num_experts=8, num_key_value_heads=2
    ),
    "mixtral": lambda: transformers.MixtralConfig(**SIZES, num_local_experts=4, num_key_value_heads=2),
    "deepseek_v3": lambda: transformers.DeepseekV3Config(
        **SIZES,
        **EXPERTS,
        n_routed_experts=8,
        n_group=2,
        topk_group=1,
        first_k_dense_replace=1,
        num_key_value_heads=4,
        q_lora_rank=64,
        kv_lora_rank=32,
        qk_rope_head_dim=16,
        qk_nope_head_dim=32,
        v_head_dim=32,
    ),
}
TOKENS = torch.arange(3, 300, 23)[None]


def small(name, seed=0):
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[name]()).eval()
    for path, parameter in model.named_parameters():
        if path.endswith("bias"):
            parameter.data.normal_(0, 0.05)
    return model


@torch.no_grad()
def lively(model):
    """Weights under which attention is sharp and every part counts. int8 holds the matrices exactly."""
    torch.manual_seed(0)
    for name, value in model.state_dict().items():
        is_transposed = model.config.model_type == "gpt_oss" and name.endswith("_proj")
        if name.endswith(
            "A_log"
        ):  # from heads that forget at once to those that remember for hundreds of tokens
            value.copy_(torch.linspace(-6, 3, len(value)))
        elif (
            name.endswith("_norm.weight") and "self_attn" in name and model.config.model_type == "gemma4_text"
        ):
            value.normal_(0.5, 0.15)  # it does not scale its scores
        elif value.ndim == 1 or name.endswith("bias"):
            value.normal_(0 if name.endswith("bias") else 1, 0.3)
        else:
            value = value.mT if is_transposed else value
            steps = torch.randint(-127, 128, value.shape).index_fill(-1, torch.tensor(0), 127)
            value.copy_(steps * 2.0 ** round(np.log2(1 / 60 / value.shape[-1] ** 0.5)))
    return model


@torch.no_grad()
def logits(model):
    return model(TOKENS).logits.float().numpy()


def projections(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def save(model, folder, replace, quantization_config=None):
    """`replace` gives a projection's tensors, by their last names."""
    tensors = dict(model.state_dict())
    for name, module in projections(model).items():
        del tensors[f"{name}.weight"]
        tensors |= {
            f"{name}.{part}": value.contiguous() for part, value in replace(module.weight.detach()).items()
        }
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    extra = {"quantization_config": quantization_config} if quantization_config else {}
    (folder / "config.json").write_text(json.dumps(model.config.to_dict() | extra))


def write_floats(model, folder):
    model.save_pretrained(folder)


def write_bfloat16_shards(model, folder):
    small("llama").bfloat16().save_pretrained(folder, max_shard_size="300KB")


def compressed(format, **weights):
    def write(model, folder):
        from compressed_tensors.compressors import ModelCompressor
        from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
        from compressed_tensors.quantization.utils import calculate_qparams

        model = small("llama")
        scheme = {
            "targets": ["Linear"],
            "weights": {"num_bits": 8, "type": "int", "strategy": "channel", **weights},
        }
        apply_quantization_config(
            model, QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
        )
        for module in projections(model).values():
            groups = module.weight.detach().reshape(*(*module.weight_scale.shape, 1)[:2], -1)
            scale, zero = calculate_qparams(
                groups.amin(-1), groups.amax(-1), module.quantization_scheme.weights
            )
            module.weight_scale.data = scale.reshape(module.weight_scale.shape)
            if hasattr(module, "weight_zero_point"):
                module.weight_zero_point.data = zero.reshape(module.weight_scale.shape)
        compressor = ModelCompressor.from_pretrained_model(model, quantization_format=format)
        compressor.compress_model(model)
        model.save_pretrained(folder)
        compressor.update_config(folder)

    return write


def write_channel_int8(model, folder):
    def replace(weight):
        scale = weight.abs().amax(1, keepdim=True) / 127
        return {"weight": (weight / scale).round().to(torch.int8), "weight_scale": scale}

    save(model, folder, replace)


def block_fp8(exponents):
    def replace(weight):
        padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % 128, 0, -len(weight) % 128))
        scale = padded.reshape(len(padded) // 128, 128, -1, 128).abs().amax((1, 3)) / 448
        scale = scale * (1 + torch.arange(scale.numel()).reshape(scale.shape))  # so that a wrong block shows
        scale = scale.log2().ceil().exp2() if exponents else scale
        spread = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(weight), : weight.shape[1]]
        stored = scale.to(torch.float8_e8m0fnu) if exponents else scale
        return {"weight": (weight / spread).to(torch.float8_e4m3fn), "weight_scale_inv": stored}

    return lambda model, folder: save(
        model, folder, replace, {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    )


def write_bitsandbytes(model, folder):
    import bitsandbytes

    def replace(weight):
        layer = bitsandbytes.nn.Linear8bitLt(weight.shape[1], len(weight), bias=False, has_fp16_weights=False)
        layer.weight = bitsandbytes.nn.Int8Params(weight.clone(), requires_grad=False, has_fp16_weights=False)
        return layer.to("cpu").state_dict()

    save(model, folder, replace, {"quant_method": "bitsandbytes", "load_in_8bit": True})


def gguf_file(path, architecture, tensors, kind="Q8_0", **settings):
    import gguf

    writer, kind = gguf.GGUFWriter(path, architecture), gguf.GGMLQuantizationType[kind]
    for name, value in settings.items():
        getattr(writer, f"add_{name}")(value)
    for name, values in tensors.items():
        writer.add_tensor(
            name,
            *([values] if values.ndim == 1 else [gguf.quantize(values, kind)]),
            raw_dtype=None if values.ndim == 1 else kind,
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def gguf_tensors(model, architecture):
    """Under llama.cpp's names, and in its order of rows."""
    import gguf

    known = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    renamed, tensors = gguf.get_tensor_name_map(known[architecture], 2), {}
    for name, value in model.state_dict().items():
        values = value.numpy()
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            # GGUF row 2i + j of a head is row j * 24 + i.
            values = values.reshape(-1, 2, 24, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
        if name.endswith("experts.gate_up_proj"):
            stacks = np.split(values, 2, axis=1)
            parts = {
                name.replace("gate_up", part) + ".weight": stacks[i] for i, part in enumerate(("gate", "up"))
            }
        else:
            parts = {name + ".weight" * name.endswith("experts.down_proj"): values}
        for own, part in parts.items():
            tensors[renamed.get_name(own, try_suffixes=(".weight", ".bias"))] = np.ascontiguousarray(part)
    return tensors


def write_gguf_mixture(model, path):
    config, is_qwen = model.config, model.config.model_type == "qwen3_moe"
    settings = {
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "context_length": config.max_position_embeddings,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "rope_freq_base": config.rope_parameters["rope_theta"],
        "expert_count": config.num_local_experts,
        "expert_used_count": config.num_experts_per_tok,
    }
    if is_qwen:
        settings["expert_feed_forward_length"] = config.moe_intermediate_size
    architecture = "qwen3moe" if is_qwen else "llama"
    gguf_file(path, architecture, gguf_tensors(model, architecture), "F32", **settings)
    return path


def write_gguf(model, folder):
    tensors = gguf_tensors(model, "llama")
    folder.mkdir(exist_ok=True)
    settings = {
        "block_count": 2,
        "embedding_length": 192,
        "feed_forward_length": 320,
        "head_count": 4,
        "head_count_kv": 2,
        "context_length": 2048,
    }
    gguf_file(
        folder / "model.gguf", "llama", tensors, **settings, layer_norm_rms_eps=1e-6, token_list=["a", "b"]
    )


# The writer, the relative error that the format and requantizing allow, and whether it is taken bit for bit.
FORMATS = {
    "float32": (write_floats, 0.008, False),
    "bfloat16 shards": (write_bfloat16_shards, 0.009, False),
    "int8": (compressed("int-quantized"), 0.008, True),
    "int8 by tensor": (compressed("int-quantized", strategy="tensor"), 0.013, True),
    "int8 with zero points": (compressed("int-quantized", symmetric=False), 0.012, False),
    "packed": (compressed("pack-quantized"), 0.008, True),
    "packed groups": (
        compressed("pack-quantized", strategy="group", group_size=64, symmetric=False),
        0.011,
        False,
    ),
    "channel int8": (write_channel_int8, 0.008, True),
    "block fp8": (block_fp8(False), 0.03, False),
    "block fp8 with exponents": (block_fp8(True), 0.03, False),
    "bitsandbytes": (write_bitsandbytes, 0.008, True),
    "gguf": (write_gguf, 0.01, False),
}
