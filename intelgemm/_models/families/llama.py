"""Llama, and the many models that copy it, such as SmolLM2."""

from intelgemm._files.gguf_layout import GgufLayout
from intelgemm._files.gguf_settings import Translation
from intelgemm._graph.attention import attend, read_heads, read_windows
from intelgemm._graph.model import Model
from intelgemm._graph.rotary import read_rotary
from intelgemm._graph.steps import linear, read_mlp
from intelgemm._graph.values import Value, read_norm, rope
from intelgemm._models.families import mistral
from intelgemm._models.family import Family


def llama(model: Model) -> Value:
    settings = model.settings
    heads = read_heads(model)
    bias = settings.flag("attention_bias", False)
    norm = read_norm(settings)
    mlp = read_mlp(settings, bias=settings.flag("mlp_bias", False))
    rotary = read_rotary(model, heads.size, context=2048)
    read_windows(model, None)  # a file may say that no layer has one

    x = model.embed(model.root.model.embed_tokens)
    for layer in model.layers:
        q, k, v = heads.project(norm(x, layer.input_layernorm), layer.self_attn, bias)
        attended = attend(rope(q, rotary), rope(k, rotary), v)
        x = x + linear(attended, layer.self_attn.o_proj, x.width, bias)
        x = x + mlp(norm(x, layer.post_attention_layernorm), layer.mlp)
    return model.head(norm(x, model.root.model.norm), model.root.lm_head)


def _translate(gguf: Translation) -> None:
    """llama.cpp calls Mistral and Mixtral `llama` too."""
    if gguf.keys.get("attention.sliding_window"):
        gguf.config["model_type"] = "mistral"
        gguf.move_window()
    mistral.translate_experts(gguf)


_GGUF = GgufLayout(
    architecture="llama",
    model_type="llama",
    translate=_translate,
    interleaves_heads=True,
    is_convertible=True,
)
FAMILIES = [Family(model_type="llama", architecture=llama, gguf=(_GGUF,))]
