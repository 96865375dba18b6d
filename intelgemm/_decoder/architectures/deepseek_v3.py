"""DeepSeek-V3 and R1: latent attention, and after the first layers a mixture with a shared expert."""

from intelgemm._decoder.experts import Mixture, mix_experts, read_expert_count
from intelgemm._decoder.latent import latent_attention, read_latent
from intelgemm._decoder.model import Model
from intelgemm._decoder.rotary import read_rotary
from intelgemm._decoder.settings import Settings
from intelgemm._decoder.steps import linear, read_activation, read_mlp
from intelgemm._decoder.values import Value, read_norm


def _read_mixture(settings: Settings) -> Mixture:
    settings.choice("scoring_func", ["sigmoid"], "sigmoid")
    settings.choice("topk_method", ["noaux_tc"], "noaux_tc")
    settings.size("moe_layer_freq", 1, high=1)
    width = settings.size("moe_intermediate_size", 2048)
    return Mixture(
        experts=read_expert_count(settings, "n_routed_experts", 256),
        width=width,
        activation=read_activation(settings),
        top_k=settings.size("num_experts_per_tok", 8),
        normalizes=settings.flag("norm_topk_prob", True),
        is_sigmoid=True,
        sets=settings.size("n_group", 8),
        kept_sets=settings.size("topk_group", 4),
        scale=settings.number("routed_scaling_factor", 2.5),
        shared_width=width * settings.size("n_shared_experts", 1, low=0),
    )


def deepseek_v3(model: Model) -> Value:
    settings, root = model.settings, model.root
    latent, mixture, norm = read_latent(settings), _read_mixture(settings), read_norm(settings)
    turns = read_rotary(model, latent.rotary_size, context=4096)
    dense_layers = settings.size("first_k_dense_replace", 3, low=0)
    settings.skip("intermediate_size")  # for where no layer is dense
    # The layers after the last guess tokens further ahead.
    extra = settings.size(
        "num_nextn_predict_layers", settings.size("num_mtp_layers", 1, low=0), low=0, high=64
    )
    model.skipped += [root.model.layers[model.layer_count + index] for index in range(extra)]

    x = model.embed(root.model.embed_tokens)
    for index, layer in enumerate(model.layers):
        attended = latent_attention(norm(x, layer.input_layernorm), layer.self_attn, latent, turns)
        x = x + linear(attended, layer.self_attn.o_proj, x.width, latent.bias)
        normed = norm(x, layer.post_attention_layernorm)
        if index < dense_layers:
            x = x + read_mlp(settings)(normed, layer.mlp)
        else:
            x = x + mix_experts(normed, layer.mlp, mixture)
    return model.head(norm(x, root.model.norm), root.lm_head)
