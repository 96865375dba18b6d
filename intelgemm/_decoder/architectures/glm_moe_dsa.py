"""GLM-5: DeepSeek-V3.2 in which a layer may take the selection of the one before."""

from intelgemm._decoder.architectures.deepseek_v3 import deepseek_v3
from intelgemm._decoder.architectures.deepseek_v32 import read_sparse_layers
from intelgemm._decoder.architectures.glm4_moe_lite import GLM
from intelgemm._decoder.model import Model
from intelgemm._decoder.values import Value


def _read_indexers(model: Model) -> list[str]:
    settings, options = model.settings, ["full", "shared"]
    period, offset = settings.size("index_topk_freq", 1), settings.size("index_skip_topk_offset", 2, low=0)
    kinds = [options[max(index - offset + 1, 0) % period > 0] for index in range(model.layer_count)]
    if isinstance(letters := settings.values.get("index_topk_pattern"), str):
        spelled = [{"F": "full", "S": "shared"}.get(letter, letter) for letter in letters]
        settings.values = settings.values | {"index_topk_pattern": spelled}
    kinds = settings.per_layer(
        "indexer_types", options, settings.per_layer("index_topk_pattern", options, kinds)
    )
    if kinds[0] != "full":
        raise settings.error(
            "the first layer must have an indexer of its own, and indexer_types says `shared`"
        )
    return kinds


def glm_moe_dsa(model: Model) -> Value:
    settings = model.settings
    settings.assume(**GLM, q_lora_rank=2048, index_n_heads=32)
    settings.expect(indexer_rope_interleave=True)
    settings.skip("index_share_for_mtp_iteration", "head_dim")
    settings.values = settings.values | {"head_dim": None}  # transformers overwrites it
    read_sparse_layers(model)
    return deepseek_v3(model, _read_indexers(model), index_neighbours=True)
