"""Finds a model's family, and declares its network."""

from collections.abc import Container

from intelgemm import _core
from intelgemm._graph.declaration import Declaration
from intelgemm._graph.model import Architecture, Model
from intelgemm._graph.settings import Settings
from intelgemm._graph.wrappers import WRAPPERS
from intelgemm._models.families import ARCHITECTURES


def architecture_of(settings: Settings) -> Architecture:
    if isinstance(kind := settings.values.get("model_type"), str) and kind not in ARCHITECTURES:
        known = ", ".join(sorted({name.removesuffix("_text") for name in [*ARCHITECTURES, *WRAPPERS]}))
        raise settings.error(f"its model_type is {kind!r:.60}, and the decoder runs {known}")
    return ARCHITECTURES[settings.choice("model_type", ARCHITECTURES)]


def _context_of(model: Model) -> int:
    most = model.longest_context
    if model.wanted_context is None:
        return min(most, model.default_context or most)
    if model.wanted_context > most:
        raise ValueError(f"the context must be from 1 to {most} for this model, got {model.wanted_context}")
    return model.wanted_context


def declare(settings: Settings, stored: Container[str] = (), context: int | None = None) -> Declaration:
    """Of a model that the decoder can run. `stored` is the names of its checkpoint's tensors."""
    architecture = architecture_of(settings)
    for name in settings.items("architectures"):
        if not str(name).endswith("ForCausalLM"):
            raise settings.error(f"it is a {name!s:.80}, and the decoder runs language models")
    model = Model(settings, stored, context)
    declaration = Declaration(architecture, model)
    model.longest_context = model.context or settings.size(
        "max_position_embeddings", high=_core.MAX_POSITIONS
    )
    model.context = _context_of(model)
    for step in declaration.steps:
        if problem := step.problem():
            raise settings.error(problem)
    settings.require_all_read()
    return declaration
