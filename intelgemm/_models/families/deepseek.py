"""DeepSeek-V3 and R1: latent attention, and after the first layers a mixture with a shared expert."""

from collections.abc import Sequence

from intelgemm._graph.experts import Mixture, read_counts, read_mlp_or_mixture
from intelgemm._graph.latent import latent_attention, read_indexer, read_latent
from intelgemm._graph.model import Model
from intelgemm._graph.rotary import read_rotary
from intelgemm._graph.steps import ByLayer, linear, read_activation
from intelgemm._graph.values import Value, read_norm


def read_deepseek_mixture(model: Model) -> ByLayer:
    settings = model.settings
    settings.choice("scoring_func", ["sigmoid"], "sigmoid")
    settings.choice("topk_method", ["noaux_tc"], "noaux_tc")
    settings.size("moe_layer_freq", 1, high=1)
    first_sparse = settings.size("first_k_dense_replace", 3, low=0)
    kinds = ["dense" if index < first_sparse else "sparse" for index in range(model.layer_count)]
    kinds = settings.per_layer("mlp_layer_types", ["dense", "sparse"], kinds)
    width = settings.size("moe_intermediate_size", 2048)
    mixture = Mixture(
        *read_counts(settings, "n_routed_experts", 256, top_k=8),
        width=width,
        activation=read_activation(settings),
        normalizes=settings.flag("norm_topk_prob", True),
        is_sigmoid=True,
        sets=settings.size("n_group", 8),
        kept_sets=settings.size("topk_group", 4),
        scale=settings.number("routed_scaling_factor", 2.5),
        shared_width=width * settings.size("n_shared_experts", 1, low=0),
    )
    model.skip_prediction_layers()
    return read_mlp_or_mixture(settings, mixture, lambda index: kinds[index] == "dense")


def deepseek_v3(model: Model, indexers: Sequence[str] = (), index_neighbours: bool = False) -> Value:
    """For sparse attention, `indexers` says of each layer whether its selection is `full` or `shared`."""
    settings, root = model.settings, model.root
    latent, feed_forward, norm = read_latent(settings), read_deepseek_mixture(model), read_norm(settings)
    turns = read_rotary(model, latent.rotary_size, context=4096)
    select = None

    x = model.embed(root.model.embed_tokens)
    for index, layer in enumerate(model.layers):
        normed = norm(x, layer.input_layernorm)
        if indexers and indexers[index] == "full":
            select = read_indexer(settings, normed, layer.self_attn.indexer, turns, index_neighbours)
        attended = latent_attention(normed, layer.self_attn, latent, turns, select)
        x = x + linear(attended, layer.self_attn.o_proj, x.width, latent.bias)
        x = x + feed_forward(norm(x, layer.post_attention_layernorm), layer.mlp, index)
    return model.head(norm(x, root.model.norm), root.lm_head)


def read_sparse_layers(model: Model) -> None:
    kinds = ["indexed_attention", "deepseek_sparse_attention"]
    model.settings.per_layer("layer_types", kinds, kinds[:1] * model.layer_count)


def deepseek_v32(model: Model) -> Value:
    """DeepSeek-V3.2: V3 in which each token sees only the positions that an indexer selects."""
    model.settings.assume(max_position_embeddings=163840)
    read_sparse_layers(model)
    return deepseek_v3(model, ["full"] * model.layer_count)
