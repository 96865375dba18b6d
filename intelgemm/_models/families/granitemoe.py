"""Granite with a mixture of experts in the place of each MLP."""

from intelgemm._files.gguf_layout import GgufLayout
from intelgemm._files.gguf_settings import Translation
from intelgemm._files.stacks import Stacking
from intelgemm._graph.experts import Mixture, mix_experts
from intelgemm._graph.model import Model
from intelgemm._graph.modules import Module
from intelgemm._graph.steps import read_activation
from intelgemm._graph.values import Value
from intelgemm._models.families import granite
from intelgemm._models.family import Family


def granitemoe(model: Model) -> Value:
    settings = model.settings
    mixture = Mixture(
        experts=settings.size("num_local_experts", 8),
        top_k=settings.size("num_experts_per_tok", 2),
        width=settings.size("intermediate_size", 11008),
        activation=read_activation(settings),
    )

    def feed_forward(x: Value, layer: Module) -> Value:
        moe = layer.block_sparse_moe
        # Published files have `router.layer`, which transformers renames as it loads them.
        router = moe.router if "weight" in moe.router else moe.router.layer
        return mix_experts(x, moe, mixture, router=router)

    return granite.layers(model, feed_forward)


def _translate(gguf: Translation) -> None:
    granite.translate_factors(gguf)
    gguf.move_experts(width="intermediate_size")


_GGUF = GgufLayout(
    architecture="granitemoe",
    model_type="granitemoe",
    layer_modules={"ffn_gate_inp": "block_sparse_moe.router.layer"},
    experts="block_sparse_moe.experts",
    translate=_translate,
    has_usual_rope_keys=False,
    interleaves_heads=True,
)
FAMILIES = [
    Family(
        model_type="granitemoe",
        architecture=granitemoe,
        stacking=Stacking(gate_up="input_linear", down="output_linear"),
        gguf=(_GGUF,),
    )
]
