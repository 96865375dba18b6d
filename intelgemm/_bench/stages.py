"""A token's stages on this machine: the time and the bytes of each, and how long its threads waited."""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from intelgemm import _core
from intelgemm._bench import token
from intelgemm._bench.records import Stage
from intelgemm._engine.decoder import Decoder, runner_of
from intelgemm._layers.dtypes import Array

HEADINGS = ["part", "stage", "count", "threads", "µs each", "MB each", "waiting"]
_TOKENS = 15


class _Place(NamedTuple):
    """Stages of different layers are alike if they have the same place."""

    step_kind: str
    name: str
    index_in_step: int


def _profiled(net: Decoder, context: int) -> list[tuple[int, str, Array]]:
    """For each stage: its step, its name, and the medians of its threads, bytes, time and busy time."""
    runner = runner_of(net)
    cache = token.made_up_cache(net, context)
    profile = _core.Profile()
    runs = []
    runner.profile = profile
    for token_id in np.random.default_rng(0).integers(net.vocab_size, size=_TOKENS).tolist():
        net([token_id], cache)
        cache.truncate(context)
        runs.append(profile.times())
    runner.profile = None
    medians = np.median([[figures for _, _, *figures in run] for run in runs], axis=0)
    return [(step, name, figures) for (step, name, *_), figures in zip(runs[0], medians, strict=True)]


def measure(net: Decoder, context: int) -> list[Stage]:
    """Like stages of all the layers make one row, with the mean of their median times."""
    steps = runner_of(net).network.parts
    alike = defaultdict[_Place, list[Array]](list)
    seen_in_step = Counter[int]()
    for step, name, figures in _profiled(net, context):
        alike[_Place(steps[step].kind, name, seen_in_step[step])].append(figures)
        seen_in_step[step] += 1
    stages = []
    for place, all_figures in alike.items():
        threads, size, ns, busy_ns = np.mean(all_figures, axis=0).tolist()
        stage = Stage(
            part=place.step_kind,
            stage=place.name,
            count=len(all_figures),
            threads=threads,
            bytes=size,
            us=ns / 1e3,
            waited_us=(ns - busy_ns / len(net.team.cpus)) / 1e3,
        )
        stages.append(stage)
    return stages


def table(stages: list[Stage]) -> list[list[str]]:
    return [
        [
            stage["part"],
            stage["stage"],
            f"{stage['count']:g}",
            f"{stage['threads']:.0f}",
            f"{stage['us']:.1f}",
            f"{stage['bytes'] / 1e6:.2f}" if stage["bytes"] else "",
            f"{stage['waited_us']:.1f} µs",
        ]
        for stage in stages
    ]
