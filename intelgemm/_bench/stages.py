"""A token's stages on this machine: the time and the bytes of each, and how long its threads waited."""

from collections import Counter
from typing import Any

import numpy as np

from intelgemm import _core
from intelgemm._bench import token
from intelgemm._engine.decoder import Decoder, runner_of

_TOKENS = 15
HEADINGS = ["part", "stage", "count", "threads", "µs each", "MB each", "waiting"]


def measure(net: Decoder, context: int) -> list[dict[str, Any]]:
    """Like stages of all the layers make one row, with the mean of their median times.

    `waited_us` is the time in which a mean thread of the team did not work. It loaded ahead or was idle.
    """
    cache, runs = token.made_up_cache(net, context), []
    runner_of(net).profile = profile = _core.Profile()
    for each in np.random.default_rng(0).integers(net.vocab_size, size=_TOKENS).tolist():
        net([each], cache)
        cache.truncate(context)
        runs.append(profile.times())
    runner_of(net).profile = None
    figures = np.median([[stage[2:] for stage in run] for run in runs], axis=0)
    rows: dict[tuple[str, str, int], list[Any]] = {}
    seen = Counter[int]()
    for (part, name, *_), own in zip(runs[0], figures, strict=True):
        rows.setdefault((runner_of(net).network.parts[part].kind, name, seen[part]), []).append(own)
        seen[part] += 1
    result = []
    for (kind, name, _), alike in rows.items():
        threads, size, ns, busy_ns = np.mean(alike, axis=0).tolist()
        row = {"part": kind, "stage": name, "count": len(alike), "threads": threads, "bytes": size}
        result.append(row | {"us": ns / 1e3, "waited_us": (ns - busy_ns / len(net.team.cpus)) / 1e3})
    return result


def table(whole: dict[str, Any]) -> list[list[str]]:
    forms = "{part}", "{stage}", "{count:g}", "{threads:.0f}", "{us:.1f}", "{mb}", "{waited_us:.1f} µs"
    rows = (row | {"mb": f"{row['bytes'] / 1e6:.2f}" if row["bytes"] else ""} for row in whole["stages"])
    return [[form.format_map(row) for form in forms] for row in rows]
