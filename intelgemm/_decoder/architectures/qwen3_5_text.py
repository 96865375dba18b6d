"""Qwen3.5's dense text model: Qwen3-Next with an MLP in each layer."""

from intelgemm._decoder.architectures.qwen3_next import hybrid_layers
from intelgemm._decoder.model import Model
from intelgemm._decoder.steps import read_mlp
from intelgemm._decoder.values import Value


def qwen3_5_text(model: Model) -> Value:
    model.settings.assume(num_key_value_heads=4)
    mlp = read_mlp(model.settings)
    return hybrid_layers(model, lambda x, module, index: mlp(x, module))
