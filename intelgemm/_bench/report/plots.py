"""Each plot is a small SVG of its own, so that a narrow page stacks them and the text keeps its size."""

import io
from collections.abc import Callable, Sequence
from itertools import cycle, groupby
from statistics import median
from typing import Any, TypeVar

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, NullFormatter, StrMethodFormatter

from intelgemm._bench.report.data import Projection, Report, Result, Scaling, Span

_Data = TypeVar("_Data")

_BLUE = "#0b6bcb"  # ours
_ORANGE = "#d9730d"
_GREEN = "#2f8f5b"
_PURPLE = "#8a55c9"
_GREY = "#9aa3ad"  # the baseline
_PALE_GREY = "#d5d9de"
_INK = "#22272e"
_ACTIVITY_COLOURS = {
    "wake": _PURPLE,
    "quantize": _ORANGE,
    "stream": _BLUE,
    "reduce": _GREEN,
    "wait": _PALE_GREY,
}
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "intelgemm",  # so that the same data gives the same page
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "legend.frameon": False,
    "legend.fontsize": 9,
}
_NO_METADATA = dict.fromkeys(["Creator", "Date", "Format", "Type"])
_WIDTH = 4.4  # in inches, as the heights are
_FEWEST_ROWS = 0.8  # the ends of the roofline
_MOST_ROWS = 300.0


def _svg(height: float) -> Callable[[Callable[[Axes, _Data], None]], Callable[[_Data], str]]:
    """Turns a function that draws on axes into one that returns an <svg> element."""

    def decorate(draw: Callable[[Axes, _Data], None]) -> Callable[[_Data], str]:
        def render(data: _Data) -> str:
            file = io.StringIO()
            with matplotlib.rc_context(_STYLE):
                figure = Figure((_WIDTH, height), layout="constrained")
                draw(figure.subplots(), data)
                figure.savefig(file, format="svg", metadata=_NO_METADATA)
            text = file.getvalue()
            return text[text.index("<svg") :]

        return render

    return decorate


def _legend_below(axes: Axes, columns: int, **options: Any) -> None:
    axes.figure.legend(
        loc="outside lower center", ncols=columns, columnspacing=1, handlelength=1.4, **options
    )


def _fraction_axis(axes: Axes, most: float, label: str) -> None:
    axes.axvline(1, color=_INK, linewidth=1, linestyle=":", zorder=0)
    axes.set(xlim=(0, max(most, 1) * 1.15), xlabel=label)
    axes.invert_yaxis()


@_svg(height=3.8)
def roofline(axes: Axes, report: Report) -> None:
    gbps = median(row["roofline_gbps"] for row in report["results"])
    peak = report["peak_gops"]
    ridge = peak / gbps / 2  # a weight byte is two operations for each row
    corners = sorted({_FEWEST_ROWS, min(max(ridge, _FEWEST_ROWS), _MOST_ROWS), _MOST_ROWS})
    label = f"{gbps:.0f} GB/s, {peak:.0f} GOPS"
    axes.plot(corners, [min(2 * mb * gbps, peak) for mb in corners], color=_INK, label=label)
    by_matrix = groupby(report["batches"], lambda batch: f"ic{batch['ic']}oc{batch['oc']}")
    for (matrix, group), colour in zip(by_matrix, cycle([_BLUE, _ORANGE, _GREEN, _PURPLE])):
        batches = list(group)
        rows = [batch["mb"] for batch in batches]
        gops = [batch["gops"] for batch in batches]
        axes.plot(rows, gops, "o-", markersize=4, linewidth=1, color=colour, label=matrix)
    axes.set_xscale("log", base=2)
    axes.set_yscale("log", base=2)
    axes.set(xticks=[1, 4, 16, 64, 256], xlabel="rows in the batch (mb)", ylabel="int8 GOPS")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axis.set_minor_formatter(NullFormatter())
    _legend_below(axes, columns=2)


@_svg(height=3.8)
def scaling(axes: Axes, measured: Scaling) -> None:
    points = measured["points"]
    threads = [point["threads"] for point in points]
    streaming = [point["streaming"] for point in points]
    burst = [point["burst"] for point in points]
    ours = [point["ours"] for point in points]
    axes.plot(threads, streaming, "o-", color=_INK, label="plain read, streaming")
    axes.plot(threads, burst, "s--", color=_ORANGE, label="plain read, one call's bytes at a time")
    axes.plot(threads, ours, "^-", color=_BLUE, label=f"intelgemm, {measured['shape']}")
    axes.set(xlabel="threads", ylabel="GB/s", ylim=(0, 1.1 * axes.get_ylim()[1]))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    _legend_below(axes, columns=1)


@_svg(height=2.7)
def ladder(axes: Axes, row: Result) -> None:
    first, *changes = (rung["step"] for rung in row["ladder"])
    names = [first, *(f"+ {change}" for change in changes)]
    fractions = [rung["fraction"] for rung in row["ladder"]]
    bars = axes.barh(names, fractions, color=[_GREY] + [_BLUE] * len(changes))
    if min(fractions) > 0.2:  # the labels fit inside the bars
        axes.bar_label(bars, fmt="%.2f", padding=-28, color="white")
    else:
        axes.bar_label(bars, fmt="%.2f", padding=3, color="black")
    _fraction_axis(axes, max(fractions), "fraction of the roofline")
    axes.set_title(row["shape"])


def _stretches(spans: list[Span], length: float) -> dict[str, list[tuple[float, float]]]:
    """One thread's activities, each as starts and lengths. Later ones are drawn on top."""
    stretches = {"wait": [(0.0, length)], "wake": [(0.0, min(span["start"] for span in spans))]}
    for activity in ("stream", "quantize", "reduce"):
        matching = [span for span in spans if span["activity"] == activity]
        stretches[activity] = [(span["start"], span["end"] - span["start"]) for span in matching]
    return stretches


@_svg(height=2.7)
def timeline(axes: Axes, row: Result) -> None:
    length = row["timeline"]["us"]
    spans = row["timeline"]["spans"]
    for thread in {span["thread"] for span in spans}:
        threads_spans = [span for span in spans if span["thread"] == thread]
        for activity, bars in _stretches(threads_spans, length).items():
            axes.broken_barh(bars, (thread - 0.4, 0.8), color=_ACTIVITY_COLOURS[activity], linewidth=0)
    axes.set(xlim=(0, length), xlabel="µs from the start of the call", ylabel="thread", title=row["shape"])
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.invert_yaxis()
    patches = [Patch(color=colour, label=activity) for activity, colour in _ACTIVITY_COLOURS.items()]
    _legend_below(axes, columns=5, handles=patches, handletextpad=0.3)


def _ranges_of_time(
    axes: Axes,
    floors: list[float],
    ranges: Sequence[tuple[float, float]],
    shift: float,
    colour: str,
    label: str,
) -> None:
    """A bar for each range of times from best to worst, as a fraction of its floor. The best end is pale."""
    places = [index + shift for index in range(len(ranges))]
    highest = [floor / best for floor, (best, _) in zip(floors, ranges, strict=True)]
    lowest = [floor / worst for floor, (_, worst) in zip(floors, ranges, strict=True)]
    bars = axes.barh(places, highest, 0.38, color=colour, alpha=0.4)
    axes.barh(places, lowest, 0.38, color=colour, label=label)
    texts = [f"{best:.0f} to {worst:.0f} µs" if best < worst else f"{worst:.0f} µs" for best, worst in ranges]
    axes.bar_label(bars, texts, padding=3, fontsize=9, bbox={"color": "white", "pad": 0})


@_svg(height=3.8)
def projection(axes: Axes, model: Projection) -> None:
    rows = model["shapes"]
    floors = [row["floor_us"] for row in rows]
    baseline = [(row.get("baseline_best_us", row["baseline_us"]), row["baseline_us"]) for row in rows]
    ours = [(row.get("ours_best_us", row["ours_us"]), row["ours_us"]) for row in rows]
    _ranges_of_time(axes, floors, baseline, shift=-0.2, colour=_GREY, label="baseline")
    _ranges_of_time(axes, floors, ours, shift=0.2, colour=_BLUE, label="intelgemm")
    axes.set_yticks(range(len(rows)), [row["shape"] for row in rows])
    _fraction_axis(axes, 1.3, f"fraction of {model['gbps']:g} GB/s")
    axes.set_title(f"A model of {model['cores']:g} cores")
    _legend_below(axes, columns=2)
