"""Small random checkpoints for the decoder, written without torch."""

import json
from itertools import pairwise

import numpy as np
from reference import F32
from safetensors.numpy import save_file

import intelgemm as ig

CONFIG = {
    "model_type": "qwen3",
    "vocab_size": 211,
    "hidden_size": 80,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 5000,
    "use_sliding_window": True,
    "sliding_window": 70,
    "max_window_layers": 1,
}


def tensors_of(config, seed=0):
    rng, hidden, size = np.random.default_rng(seed), config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    width, vocabulary = config["intermediate_size"], config["vocab_size"]
    shapes = {
        "model.embed_tokens": (vocabulary, hidden),
        "lm_head": (vocabulary, hidden),
        "model.norm": (hidden,),
    }
    for layer in range(config["num_hidden_layers"]):
        own = {
            **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (hidden,)),
            **dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), (size,)),
            **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (keys, hidden)),
            **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (width, hidden)),
            "self_attn.q_proj": (queries, hidden),
            "self_attn.o_proj": (hidden, queries),
            "mlp.down_proj": (hidden, width),
        }
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}
    return {f"{name}.weight": random_tensor(rng, shape) for name, shape in shapes.items()}


def random_tensor(rng, shape):
    """Uniform, since those numbers are the same with every NumPy."""
    values = rng.integers(-1000, 1001, shape) / 1000
    return (values * (3 / shape[1]) ** 0.5 if len(shape) == 2 else 1.5 + values / 2).astype(F32)


def write(folder, config=CONFIG, tensors=None, **changes):
    """`changes` apply to config.json alone."""
    folder.mkdir(exist_ok=True)
    save_file(tensors_of(config) if tensors is None else tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def tokens(count, seed=0):
    return np.random.default_rng([seed, count]).integers(0, CONFIG["vocab_size"], count).tolist()


def all_logits(net, text, cuts=()):
    cache, bounds = net.new_cache(), [0, *cuts, len(text)]
    return np.concatenate([net(text[a:b], cache, all_logits=True) for a, b in pairwise(bounds)])


def load(folder, threads=1, **options):
    return ig.Decoder.load(folder, team=ig.Team(threads, runtime="native"), **options)
