"""Qwen3.5's text model with experts: Qwen3-Next with other defaults."""

from intelgemm._decoder.architectures.qwen3_next import qwen3_next
from intelgemm._decoder.model import Model
from intelgemm._decoder.values import Value


def qwen3_5_moe_text(model: Model) -> Value:
    model.settings.assume(num_experts=256, num_experts_per_tok=8)
    return qwen3_next(model)
