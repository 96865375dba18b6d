"""GLM-4.7-Flash: DeepSeek-V3 with other defaults."""

from intelgemm._decoder.architectures.deepseek_v3 import deepseek_v3
from intelgemm._decoder.model import Model
from intelgemm._decoder.values import Value

GLM = {
    "n_group": 1,
    "topk_group": 1,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 202752,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
}


def glm4_moe_lite(model: Model) -> Value:
    model.settings.assume(**GLM, q_lora_rank=768, first_k_dense_replace=1, routed_scaling_factor=1.8)
    model.settings.assume(n_routed_experts=64, num_experts_per_tok=4, moe_intermediate_size=1536)
    return deepseek_v3(model)
