"""DeepSeek-V3.2: V3 in which each token sees only the positions that an indexer selects."""

from intelgemm._decoder.architectures.deepseek_v3 import deepseek_v3
from intelgemm._decoder.model import Model
from intelgemm._decoder.values import Value


def read_sparse_layers(model: Model) -> None:
    kinds = ["indexed_attention", "deepseek_sparse_attention"]
    model.settings.per_layer("layer_types", kinds, kinds[:1] * model.layer_count)


def deepseek_v32(model: Model) -> Value:
    model.settings.assume(max_position_embeddings=163840)
    read_sparse_layers(model)
    return deepseek_v3(model, ["full"] * model.layer_count)
