"""Granite 4, where every layer is attention and there are no experts."""

from intelgemm._decoder.architectures.granite import granite_layers
from intelgemm._decoder.model import Model
from intelgemm._decoder.steps import read_mlp
from intelgemm._decoder.values import Value


def granitemoehybrid(model: Model) -> Value:
    settings = model.settings
    if {"mamba", "linear_attention"} & set(map(str, settings.items("layer_types") or ["mamba"])):
        raise settings.error("it has Mamba layers, which the decoder does not run")
    settings.per_layer("layer_types", ["attention", "full_attention"], ["attention"] * model.layer_count)
    settings.size("num_local_experts", 8, low=0, high=0)
    settings.skip("num_experts_per_tok", "intermediate_size", "time_step_limit")
    settings.skip(*(name for name in settings.values if name.startswith("mamba_")))
    settings.expect(normalization_function="rmsnorm")
    settings.assume(shared_intermediate_size=1024)
    mlp = read_mlp(
        settings, width="shared_intermediate_size", parts=("input_linear", "input_linear", "output_linear")
    )
    has_rope = settings.choice("position_embedding_type", ["rope", "nope"], "nope") == "rope"
    return granite_layers(model, lambda x, layer: mlp(x, layer.shared_mlp), has_rope)
