"""A file for each family. The defaults are transformers', for settings that a checkpoint leaves out."""

from importlib import import_module
from inspect import getmembers, isfunction
from pkgutil import iter_modules

from intelgemm._graph.model import Architecture

# A public function is named after the `model_type` that it runs, unless its name starts with `read_`.
ARCHITECTURES: dict[str, Architecture] = {}
for _family in iter_modules(__path__):
    for _name, _function in getmembers(import_module(f"{__name__}.{_family.name}"), isfunction):
        if _function.__module__.startswith(__name__) and not _name.startswith(("_", "read_")):
            ARCHITECTURES[_name] = _function
ARCHITECTURES |= {"ministral": ARCHITECTURES["mistral"], "kimi_k2": ARCHITECTURES["deepseek_v3"]}
