"""A *prediction layer* guesses the token after the next, from the model's hidden state and the next token."""

from dataclasses import dataclass

from intelgemm._files import names
from intelgemm._graph.model import Model
from intelgemm._graph.modules import Module
from intelgemm._graph.steps import HIDDEN_STATES, NEXT_HIDDEN_STATES, Block, linear
from intelgemm._graph.values import ModelNorm, Value, join


@dataclass(frozen=True, kw_only=True)
class PredictionModules:
    embedding_norm: Module
    hidden_norm: Module
    projection: Module
    layer: Module
    last_norm: Module

    @property
    def are_stored(self) -> bool:
        return "weight" in self.projection


def after_the_last_layer(model: Model) -> PredictionModules:
    """As DeepSeek's checkpoints name them, and as any GGUF file's are translated."""
    layer = model.root.model.layers[model.layer_count]
    return PredictionModules(
        embedding_norm=layer.enorm,
        hidden_norm=layer.hnorm,
        projection=layer.eh_proj,
        layer=layer,
        last_norm=layer.shared_head.norm,
    )


def predict(model: Model, modules: PredictionModules, norm: ModelNorm, block: Block) -> Value:
    """The logits. `block` is one of the family's layers. The embedding and the head are the model's."""
    model.scope = modules.layer
    model.skipped += [modules.layer.embed_tokens, modules.layer.shared_head.head]  # copies of the model's
    embedded = norm(model.embed_as_target(), modules.embedding_norm)
    hidden = norm(model.input(HIDDEN_STATES, model.hidden), modules.hidden_norm)
    x = block(linear(join(embedded, hidden), modules.projection, model.hidden), modules.layer)
    x = norm(x, modules.last_norm)
    model.output(NEXT_HIDDEN_STATES, x)
    return model.head(x, model.root[names.PREDICTION_HEAD])
