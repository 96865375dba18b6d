"""Fuzzes one of our parsers with atheris: fuzz.py TARGET CORPUS [LIBFUZZER_FLAG...]

Any input must parse, or raise ValueError, within libFuzzer's limits of time and memory.
"""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

import atheris
import ml_dtypes  # noqa: F401  (imported first, so that only our own code is instrumented)

with atheris.instrument_imports(include=["intelgemm"]):
    from intelgemm._checkpoints.load import open_checkpoint
    from intelgemm._machine import topology
    from intelgemm._planning import tuning
    from intelgemm._tools.measure import models, shape_files
    from intelgemm._tools.report import data as report_data

# libFuzzer limits the peak resident size, and Linux carries the parent's peak over an exec. A fork does not.
if child := os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

SCRATCH = tempfile.TemporaryDirectory()


def as_file(data):
    (path := Path(SCRATCH.name, "input")).write_bytes(data)
    return path


def checkpoint(data):
    opened = open_checkpoint(as_file(data))
    for module in opened.matrices():
        weight = opened.weight(module)
        weight.int8(), opened.bias(module, weight.oc)
    opened.config.get("model_type"), opened.tied_embedding(), list(map(opened.read, opened.others()))


TARGETS = {
    "safetensors": checkpoint,
    "gguf": checkpoint,
    "shapes": shape_files.parse_shapes,
    "tuning": tuning.parse,
    "sysfs": lambda data: topology.parse_list(data.decode(errors="replace")),
    "report": lambda data: report_data.read(as_file(data)),
    "config": lambda data: models.decoder_blocks(models.open_model(str(as_file(data)))[0], 3),
}


def run_one(data, target=TARGETS[sys.argv[1]]):
    with contextlib.suppress(ValueError):
        target(data)


atheris.Setup([sys.argv[0], *sys.argv[2:]], run_one)
atheris.Fuzz()
