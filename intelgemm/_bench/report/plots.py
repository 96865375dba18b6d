"""Each plot is a small SVG of its own, so that a narrow page stacks them and the text keeps its size."""

import io
import re
from collections.abc import Callable
from functools import wraps
from itertools import cycle, groupby
from operator import itemgetter
from statistics import median
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, NullFormatter, StrMethodFormatter

from intelgemm._bench.report.data import Report

_OURS, _OTHER, _INK = "#0b6bcb", "#9aa3ad", "#22272e"
_SERIES = [_OURS, "#d9730d", "#2f8f5b", "#8a55c9"]
_ACTIVITIES = {"wake": _SERIES[3], "quantize": _SERIES[1], "stream": _OURS, "reduce": _SERIES[2]}
_ACTIVITIES["wait"] = "#d5d9de"
_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "intelgemm", "text.parse_math": False, "font.size": 10}
_STYLE |= {"axes.spines.top": False, "axes.spines.right": False}
_STYLE |= {"axes.titlesize": 10, "axes.titleweight": "bold", "legend.frameon": False, "legend.fontsize": 9}


def _svg(height: float) -> Callable[[Callable[..., None]], Callable[..., str]]:
    def decorate(draw: Callable[..., None]) -> Callable[..., str]:
        @wraps(draw)
        def render(*arguments: Any) -> str:
            with matplotlib.rc_context(_STYLE):
                figure, text = Figure((4.4, height), layout="constrained"), io.StringIO()
                draw(figure.subplots(), *arguments)
                nothing = dict.fromkeys(("Creator", "Date", "Format", "Type"))
                figure.savefig(text, format="svg", metadata=nothing)
            return re.sub(r"^.*?(?=<svg)", "", text.getvalue(), flags=re.DOTALL)

        return render

    return decorate


def _legend_below(axes: Any, count: int, **options: Any) -> None:
    axes.figure.legend(loc="outside lower center", ncols=count, columnspacing=1, handlelength=1.4, **options)


@_svg(3.8)
def roofline(axes: Any, report: Report) -> None:
    gbps, peak = median(row["roofline_gbps"] for row in report["results"]), report["peak_gops"]
    ridge = peak / gbps / 2  # a weight byte is two operations for each row
    rows = sorted({0.8, 300, min(max(ridge, 0.8), 300)})
    label = f"{gbps:.0f} GB/s, {peak:.0f} GOPS"
    axes.plot(rows, [min(2 * mb * gbps, peak) for mb in rows], color=_INK, label=label)
    by_matrix = groupby(report["batches"], itemgetter("ic", "oc"))
    for ((ic, oc), own), colour in zip(by_matrix, cycle(_SERIES)):
        batches, gops = zip(*((point["mb"], point["gops"]) for point in own), strict=True)
        axes.plot(batches, gops, "o-", markersize=4, linewidth=1, color=colour, label=f"ic{ic}oc{oc}")
    axes.set_xscale("log", base=2)
    axes.set_yscale("log", base=2)
    axes.set(xticks=[1, 4, 16, 64, 256], xlabel="rows in the batch (mb)", ylabel="int8 GOPS")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axis.set_minor_formatter(NullFormatter())
    _legend_below(axes, 2)


@_svg(3.8)
def scaling(axes: Any, report: Report) -> None:
    points = report["scaling"]["points"]
    threads = [point["threads"] for point in points]
    series = [
        ("streaming", "o-", _INK, "plain read, streaming"),
        ("burst", "s--", _SERIES[1], "plain read, one call's bytes at a time"),
        ("ours", "^-", _OURS, f"intelgemm, {report['scaling']['shape']}"),
    ]
    for key, style, colour, label in series:
        axes.plot(threads, [point[key] for point in points], style, color=colour, label=label)
    axes.set(xlabel="threads", ylabel="GB/s", ylim=(0, 1.1 * axes.get_ylim()[1]))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    _legend_below(axes, 1)


def _fraction_axis(axes: Any, most: float, label: str) -> None:
    axes.axvline(1, color=_INK, linewidth=1, linestyle=":", zorder=0)
    axes.set(xlim=(0, max(most, 1) * 1.15), xlabel=label)
    axes.invert_yaxis()


@_svg(2.7)
def ladder(axes: Any, row: dict[str, Any]) -> None:
    fractions = [rung["fraction"] for rung in row["ladder"]]
    names = [("+ " if index else "") + rung["step"] for index, rung in enumerate(row["ladder"])]
    bars = axes.barh(names, fractions, color=[_OTHER] + [_OURS] * (len(names) - 1))
    inside = min(fractions) > 0.2
    axes.bar_label(bars, fmt="%.2f", padding=-28 if inside else 3, color="white" if inside else "black")
    _fraction_axis(axes, max(fractions), "fraction of the roofline")
    axes.set_title(row["shape"])


@_svg(2.7)
def timeline(axes: Any, row: dict[str, Any]) -> None:
    length, spans = row["timeline"]["us"], row["timeline"]["spans"]
    for thread in {span["thread"] for span in spans}:
        own = [span for span in spans if span["thread"] == thread]
        stretches = {"wait": [(0, length)], "wake": [(0, min(span["start"] for span in own))]}
        for name in ("stream", "quantize", "reduce"):  # later ones lie on top
            stretches[name] = [(it["start"], it["end"] - it["start"]) for it in own if it["activity"] == name]
        for name, bars in stretches.items():
            axes.broken_barh(bars, (thread - 0.4, 0.8), color=_ACTIVITIES[name], linewidth=0)
    axes.set(xlim=(0, length), xlabel="µs from the start of the call", ylabel="thread", title=row["shape"])
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.invert_yaxis()
    patches = [Patch(color=colour, label=name) for name, colour in _ACTIVITIES.items()]
    _legend_below(axes, 5, handles=patches, handletextpad=0.3)


@_svg(3.8)
def projection(axes: Any, report: Report) -> None:
    model = report["projection"]
    rows = model["shapes"]
    series = (-0.2, "baseline_us", _OTHER, "baseline"), (0.2, "ours_us", _OURS, "intelgemm")
    for shift, key, colour, label in series:
        fractions = [row["floor_us"] / row[key] for row in rows]
        places = [index + shift for index in range(len(rows))]
        bests = [row.get(key.replace("_us", "_best_us")) or row[key] for row in rows]
        highest = [row["floor_us"] / best for row, best in zip(rows, bests, strict=True)]
        bars = axes.barh(places, highest, 0.38, color=colour, alpha=0.4)
        axes.barh(places, fractions, 0.38, color=colour, label=label)
        ranges = zip(bests, (row[key] for row in rows), strict=True)
        times = [f"{best:.0f} to " * (best < worst) + f"{worst:.0f} µs" for best, worst in ranges]
        axes.bar_label(bars, times, padding=3, fontsize=9, bbox={"color": "white", "pad": 0})
    axes.set_yticks(range(len(rows)), [row["shape"] for row in rows])
    _fraction_axis(axes, 1.3, f"fraction of {model['gbps']:g} GB/s")
    axes.set_title(f"A model of {model['cores']:g} cores")
    _legend_below(axes, 2)
