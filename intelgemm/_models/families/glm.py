"""GLM-4.5 to 4.7: DeepSeek-V3's mixture with ordinary attention, and RoPE on half of each head."""

from intelgemm._graph.attention import attend, read_heads
from intelgemm._graph.model import Model
from intelgemm._graph.rotary import read_rotary
from intelgemm._graph.steps import linear
from intelgemm._graph.values import Value, read_norm, rope
from intelgemm._models.families.deepseek import deepseek_v3, read_deepseek_mixture, read_sparse_layers


def glm4_moe(model: Model) -> Value:
    settings, root = model.settings, model.root
    heads, bias = read_heads(model, keys=8), settings.flag("attention_bias", False)
    norm, norms_heads = read_norm(settings, epsilon=1e-5), settings.flag("use_qk_norm", False)
    turns = read_rotary(model, heads.size, context=131072, part=0.5)
    settings.assume(n_routed_experts=128, moe_intermediate_size=1408, first_k_dense_replace=1)
    settings.assume(n_group=1, topk_group=1, routed_scaling_factor=1.0)
    feed_forward = read_deepseek_mixture(model)

    x = model.embed(root.model.embed_tokens)
    for index, layer in enumerate(model.layers):
        q, k, v = heads.project(norm(x, layer.input_layernorm), layer.self_attn, bias)
        if norms_heads:
            q, k = norm(q, layer.self_attn.q_norm), norm(k, layer.self_attn.k_norm)
        x = x + linear(attend(rope(q, turns), rope(k, turns), v), layer.self_attn.o_proj, x.width)
        x = x + feed_forward(norm(x, layer.post_attention_layernorm), layer.mlp, index)
    return model.head(norm(x, root.model.norm), root.lm_head)


_GLM = {"n_group": 1, "topk_group": 1, "rms_norm_eps": 1e-5, "max_position_embeddings": 202752}
_GLM |= {"qk_nope_head_dim": 192, "v_head_dim": 256}


def glm4_moe_lite(model: Model) -> Value:
    """GLM-4.7-Flash: DeepSeek-V3 with other defaults."""
    model.settings.assume(**_GLM, q_lora_rank=768, first_k_dense_replace=1, routed_scaling_factor=1.8)
    model.settings.assume(n_routed_experts=64, num_experts_per_tok=4, moe_intermediate_size=1536)
    return deepseek_v3(model)


def _read_indexers(model: Model) -> list[str]:
    settings, options = model.settings, ["full", "shared"]
    period, offset = settings.size("index_topk_freq", 1), settings.size("index_skip_topk_offset", 2, low=0)
    kinds = [options[max(index - offset + 1, 0) % period > 0] for index in range(model.layer_count)]
    if isinstance(letters := settings.values.get("index_topk_pattern"), str):
        spelled = [{"F": "full", "S": "shared"}.get(letter, letter) for letter in letters]
        settings.values = settings.values | {"index_topk_pattern": spelled}
    kinds = settings.per_layer("index_topk_pattern", options, kinds)
    if (kinds := settings.per_layer("indexer_types", options, kinds))[0] != "full":
        raise settings.error("the first layer needs an indexer of its own, and indexer_types says `shared`")
    return kinds


def glm_moe_dsa(model: Model) -> Value:
    """GLM-5: DeepSeek-V3.2 in which a layer may take the selection of the one before."""
    settings = model.settings
    settings.assume(**_GLM, q_lora_rank=2048, index_n_heads=32)
    settings.expect(indexer_rope_interleave=True)
    settings.skip("index_share_for_mtp_iteration", "head_dim")
    settings.values = settings.values | {"head_dim": None}  # transformers overwrites it
    read_sparse_layers(model)
    return deepseek_v3(model, _read_indexers(model), index_neighbours=True)
