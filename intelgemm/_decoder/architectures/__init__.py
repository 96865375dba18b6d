"""A file for each architecture. The defaults are transformers', for settings that a checkpoint leaves out."""

from importlib import import_module
from pkgutil import iter_modules

from intelgemm._decoder.model import Architecture

# A file and the function in it are both named after the `model_type` that they run.
ARCHITECTURES: dict[str, Architecture] = {
    name: getattr(import_module(f"{__name__}.{name}"), name) for _, name, _ in iter_modules(__path__)
}
_OTHER_NAMES = {"ministral": "mistral", "kimi_k2": "deepseek_v3"}
ARCHITECTURES |= {other: ARCHITECTURES[name] for other, name in _OTHER_NAMES.items()}
