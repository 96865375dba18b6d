"""The class for each kind of drafter that has a network."""

from intelgemm._engine.drafts.assistant import Assistant
from intelgemm._engine.drafts.networks import NetworkDrafter
from intelgemm._engine.drafts.prediction_layer import PredictionLayer
from intelgemm._engine.drafts.smaller_model import SmallerModel
from intelgemm._models.drafters import Kind

CLASSES: dict[Kind, type[NetworkDrafter]] = {
    Kind.SMALLER_MODEL: SmallerModel,
    Kind.PREDICTION_LAYER: PredictionLayer,
    Kind.ASSISTANT: Assistant,
}
