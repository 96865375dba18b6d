"""Fuzzes one of our parsers with atheris: fuzz.py TARGET CORPUS [LIBFUZZER_FLAG...]

Any input must parse, or raise ValueError, within libFuzzer's limits of time and memory.
"""

import contextlib
import json
import os
import sys
import tempfile
import warnings
from pathlib import Path

import atheris
import ml_dtypes  # noqa: F401  (imported first, so that only our own code is instrumented)
import numpy as np
from safetensors.numpy import save_file

with atheris.instrument_imports(include=["intelgemm"]):
    import networks

    from intelgemm import Decoder, Team
    from intelgemm._bench import models, shape_files
    from intelgemm._bench.report import data as report_data
    from intelgemm._layers.options import LayerOptions
    from intelgemm._machine import topology
    from intelgemm._models.opening import open_checkpoint
    from intelgemm._planning import tuning
    from intelgemm._vocabulary.side_files import side_file
    from intelgemm._weights.packing import round_and_pack
    from intelgemm._weights.recipe import Recipe
    from intelgemm._weights.rounding import to_int8

# libFuzzer limits the peak resident size, and Linux carries the parent's peak over an exec. A fork does not.
if child := os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

SCRATCH, OPTIONS = tempfile.TemporaryDirectory(), LayerOptions(Team(1), "int8")
warnings.filterwarnings("ignore", message="/.*: ")  # ours name their file, and NumPy's do not


def as_file(data):
    (path := Path(SCRATCH.name, "input")).write_bytes(data)
    return path


def checkpoint(data):
    opened = open_checkpoint(as_file(data))
    for module in opened.matrices():
        weight = opened.weight(module)
        to_int8(weight)
        holding = Recipe.of_layers(OPTIONS, opened).holding(module, opened.usable_weight(module))
        layer = round_and_pack(weight, holding, opened.bias(module, weight.oc), OPTIONS.team)
        layer(np.ones(weight.ic, np.float32))
    opened.config.get("model_type")
    opened.tied_embedding()
    for name in opened.others():
        opened.read(name)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        side_file(opened, name)


def low_bit(data):
    """The first byte chooses the config.json."""
    methods = [
        {"quant_method": "gptq"},
        {"quant_method": "gptq", "format": "gptq_v2"},
        {"quant_method": "awq"},
    ]
    settings = methods[sum(data[:1]) % 3] | {"group_size": 32, "weight_block_size": [1, 32]}
    Path(SCRATCH.name, "config.json").write_text(json.dumps({"quantization_config": settings}))
    checkpoint(data[1:])


def decoder(data):
    """The data is the config.json of a small model."""
    Path(SCRATCH.name, "config.json").write_bytes(data)
    if not (weights := Path(SCRATCH.name, "model.safetensors")).exists():
        save_file(networks.tensors_of(networks.LATENT), weights)
    net = Decoder.load(weights, team=OPTIONS.team)
    net([0], net.new_cache())


TARGETS = {
    "low-bit": low_bit,
    "decoder": decoder,
    "safetensors": checkpoint,
    "gguf": checkpoint,
    "shapes": shape_files.parse_shapes,
    "tuning": tuning.parse,
    "sysfs": lambda data: topology.parse_list(data.decode(errors="replace")),
    "report": lambda data: report_data.read(as_file(data)),
    "config": lambda data: models.rank_config(models.open_model(str(as_file(data)))[0], 3),
}


def run_one(data, target=TARGETS[sys.argv[1]]):
    with contextlib.suppress(ValueError):
        target(data)


atheris.Setup([sys.argv[0], *sys.argv[2:]], run_one)
atheris.Fuzz()
