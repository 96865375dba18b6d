"""Finds a model's family among the files of `families`, and declares its network."""

from collections.abc import Container, Iterator
from importlib import import_module
from pkgutil import iter_modules

from intelgemm import _core
from intelgemm._base.checks import Json
from intelgemm._files import stacks
from intelgemm._files.gguf_layout import GgufLayout
from intelgemm._files.stacks import Stacking
from intelgemm._graph.declaration import Declaration
from intelgemm._graph.model import Model
from intelgemm._graph.settings import Settings
from intelgemm._models import families, wrappers
from intelgemm._models.family import Family


def _all_families() -> Iterator[Family]:
    for module in iter_modules(families.__path__):
        yield from import_module(f"{families.__name__}.{module.name}").FAMILIES


FAMILIES = {name: family for family in _all_families() for name in (family.model_type, *family.aliases)}
WRAPPED_FAMILIES = {family.wrapper.model_type: family for family in FAMILIES.values() if family.wrapper}
_GGUF_LAYOUTS = {layout.architecture: layout for family in FAMILIES.values() for layout in family.gguf}
_ASSISTANTS = [family.assistant for family in FAMILIES.values() if family.assistant]
_GGUF_LAYOUTS |= {assistant.gguf.architecture: assistant.gguf for assistant in _ASSISTANTS}
_ASSISTED_FAMILIES = {family.assistant.model_type: family for family in FAMILIES.values() if family.assistant}


def model_types() -> list[str]:
    """Those that the decoder runs, as users know them."""
    return sorted({name.removesuffix("_text") for name in [*FAMILIES, *WRAPPED_FAMILIES]})


def gguf_layout(architecture: str) -> GgufLayout | None:
    return _GGUF_LAYOUTS.get(architecture)


def stacking(config: Json) -> Stacking:
    model_type = str(config.get("model_type"))
    family = FAMILIES.get(model_type) or WRAPPED_FAMILIES.get(model_type)
    return family.stacking if family else stacks.USUAL


def text_settings(place: object, config: Json) -> Settings:
    """The settings of a checkpoint's text model, which may lie inside a wrapper."""
    family = WRAPPED_FAMILIES.get(str(config.get("model_type")))
    return wrappers.unwrapped(place, config, family) if family else Settings(place, config)


def text_config(config: Json) -> Json:
    """The config itself, or that of the text model within it, with no check of the rest."""
    inner = config.get("text_config") or config
    if not isinstance(inner, dict):
        raise ValueError("text_config must be a JSON object")
    family = WRAPPED_FAMILIES.get(str(config.get("model_type")))
    return wrappers.with_defaults(inner, family) if family else inner


def family_of(settings: Settings) -> Family:
    model_type = settings.values.get("model_type")
    if is_assistant(settings.values):
        raise settings.error("it only guesses for another model, so give it as that one's drafter")
    if isinstance(model_type, str) and model_type not in FAMILIES:
        known = ", ".join(model_types())
        raise settings.error(f"its model_type is {model_type!r:.60}, and the decoder runs {known}")
    return FAMILIES[settings.choice("model_type", FAMILIES)]


def declare(
    settings: Settings,
    stored: Container[str] = (),
    context: int | None = None,
    target: Declaration | None = None,
) -> Declaration:
    """Declares a text model, or refuses one that the decoder cannot run.

    `stored` has the names of its checkpoint's tensors, and `context` is the user's choice. A drafter
    has a `target`.
    """
    family = family_of(settings)
    for name in settings.items("architectures"):
        if not str(name).endswith("ForCausalLM"):
            raise settings.error(f"it is a {name!s:.80}, and the decoder runs language models")
    settings.assume(family.defaults)
    model = Model(
        settings, stored, wrappers.renamed_modules(stored, family), wanted_context=context, target=target
    )
    declaration = Declaration(family.architecture, model)

    if not model.longest_context:  # it has no RoPE
        model.longest_context = settings.size("max_position_embeddings", high=_core.MAX_POSITIONS)
    if model.context > model.longest_context:
        raise ValueError(
            f"the context must be from 1 to {model.longest_context} for this model, got {context}"
        )
    _require_runnable(declaration)
    return declaration


def _require_runnable(declaration: Declaration) -> None:
    settings = declaration.model.settings
    for step in declaration.steps:
        problem = step.problem()
        if problem:
            raise settings.error(problem)
    settings.require_all_read()


def declare_prediction_layer(
    place: object, stored: Container[str], target: Declaration
) -> Declaration | None:
    """The target's prediction layer, if these tensors have it. It has the target's settings."""
    family = family_of(target.model.settings)
    settings = Settings(place, target.model.settings.values)
    renamed = wrappers.renamed_modules(stored, family)
    model = Model(settings, stored, renamed, wanted_context=target.model.context, target=target)
    if not (family.prediction and family.prediction.modules(model).are_stored):
        return None
    return Declaration(family.prediction.architecture, model)


def is_assistant(config: Json) -> bool:
    return str(config.get("model_type")) in _ASSISTED_FAMILIES


def declare_assistant(
    place: object, config: Json, stored: Container[str], target: Declaration
) -> Declaration:
    assisted = _ASSISTED_FAMILIES[config["model_type"]]
    assistant = assisted.assistant
    assert assistant
    family = family_of(target.model.settings)
    if family.architecture is not assisted.architecture:
        raise ValueError(f"{place} is a {assistant.model_type}, which cannot guess for a {family.model_type}")
    outer = {name: value for name, value in config.items() if name != "text_config"}
    settings = Settings(place, outer | text_config(config))
    settings.skip("model_type", "architectures")
    settings.assume(assisted.defaults)
    declaration = Declaration(assistant.architecture, Model(settings, stored, target=target))
    _require_runnable(declaration)
    return declaration
