"""Phi-3 and Phi-4: Llama with joined matrices, and with RoPE on a part of each head."""

from intelgemm._files.gguf_layout import GgufLayout
from intelgemm._files.gguf_settings import Translation
from intelgemm._graph.attention import attend, read_heads, read_window
from intelgemm._graph.model import Model
from intelgemm._graph.rotary import read_rotary
from intelgemm._graph.steps import linear, read_mlp
from intelgemm._graph.values import Value, read_norm, rope
from intelgemm._models.family import Family

_GGUF_ROPE_FACTORS = {"long_factor": "rope_factors_long.weight", "short_factor": "rope_factors_short.weight"}


def phi3(model: Model) -> Value:
    settings = model.settings
    heads = read_heads(model)
    norm = read_norm(settings, epsilon=1e-5)
    mlp = read_mlp(settings, parts=("gate_up_proj", "gate_up_proj", "down_proj"))
    rotary = read_rotary(model, heads.size, context=4096, share=1.0)
    window = read_window(settings, default=None)
    settings.expect(full_attn_mod=1, interpolate_factor=1, lm_head_bias=False)
    query_width = heads.queries * heads.size
    key_width = heads.keys * heads.size

    x = model.embed(model.root.model.embed_tokens)
    for layer in model.layers:
        joined = linear(norm(x, layer.input_layernorm), layer.self_attn.qkv_proj, query_width + 2 * key_width)
        q, k, v = (part.in_heads(part.width // heads.size) for part in joined.split(query_width, key_width))
        attended = attend(rope(q, rotary), rope(k, rotary), v, window=window)
        x = x + linear(attended, layer.self_attn.o_proj, x.width)
        x = x + mlp(norm(x, layer.post_attention_layernorm), layer.mlp)
    return model.head(norm(x, model.root.model.norm), model.root.lm_head)


def _translate(gguf: Translation) -> None:
    gguf.move(
        rotary_dim="rope.dimension_count",
        original_max_position_embeddings="rope.scaling.original_context_length",
    )
    gguf.move_window()
    if any(name in gguf.tensors for name in _GGUF_ROPE_FACTORS.values()):
        factors = {
            setting: gguf.tensors[name].read().tolist() for setting, name in _GGUF_ROPE_FACTORS.items()
        }
        attention_factor = gguf.keys.pop("rope.scaling.attn_factor", 1)
        gguf.config["rope_scaling"] = {
            "rope_type": "longrope",
            "attention_factor": attention_factor,
            **factors,
        }


_GGUF = GgufLayout(
    architecture="phi3",
    model_type="phi3",
    layer_modules={"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    translate=_translate,
    has_usual_rope_keys=False,
    tensors_in_settings=tuple(_GGUF_ROPE_FACTORS.values()),
    keeps_qkv_joined=True,
)
FAMILIES = [
    Family(
        model_type="phi3",
        architecture=phi3,
        defaults={"original_max_position_embeddings": 4096},
        gguf=(_GGUF,),
    )
]
