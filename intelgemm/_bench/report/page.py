"""One self-contained page: no script, and nothing from the network."""

import re
from collections.abc import Iterable
from html import escape
from importlib.resources import files
from typing import Any

from intelgemm._bench import stages, token
from intelgemm._bench.facts import describe
from intelgemm._bench.report import plots, verdict
from intelgemm._bench.report.data import Report
from intelgemm._bench.speed import overall_note

_TERMS = {
    "Shape": "mb rows times an int8 matrix of ic inputs and oc outputs, whose weights are in no cache.",
    "Roofline": "The fastest that the same cores read memory while they do nothing else.",
    "Fraction": "Our speed over the roofline. The two are timed in turns, and this is the median ratio.",
    "Spread": "The range that holds the middle half of those ratios.",
    "GOPS": "Billions of integer operations a second. A multiplication and an addition are two.",
    "Kernel family": "Our code for one instruction set, such as avx2, vnni or amx.",
    "Look-ahead": "A thread that must wait loads the weights that it will need next.",
}
_ABOUT = {
    "verdict": "Each shape is called from Python. The sentence under it names what limits it.",
    "parts": "Each part is summed over the layers. A part's first weights load during the part before it, so "
    "its own fraction can pass 1.",
    "stages": "A stage is work that must all be done before the next one starts. Waiting is the time in "
    "which a mean thread did not work. Much waiting with few bytes means that more cores do not help.",
    "roofline": "The black line rises with the memory bandwidth, and is flat at our kernels' best rate in "
    "cache. On the slope, more rows cost almost nothing; on the flat part, arithmetic sets the pace.",
    "threads": "A burst as short as one call pays for starting and joining the threads, so it is the ceiling "
    "for a single layer. A line that is still rising means that more cores would bring more bandwidth.",
    "ladder": "Each bar adds one change to the bar above. The first four read int8, and each bar counts its "
    "own bytes. The split matters on many cores, and look-ahead when there is other work between calls.",
    "call": "A call of median length. Threads wake, quantize the rows, stream their weights, reduce any "
    "partial sums, and wait for the others.",
    "model": "This is the planner's cost model for one sub-NUMA cluster of a Xeon 6980P. It is not a "
    "measurement, and uses none from this machine.",
}
_HEAD = """<!doctype html><html lang='en'><head><meta charset='utf-8'>
<meta name='viewport' content='width=device-width, initial-scale=1'>
<meta http-equiv='Content-Security-Policy' content="default-src 'none'; style-src 'unsafe-inline'">"""


def _terms(entries: Iterable[tuple[str, str]]) -> str:
    return "".join(f"<dt>{escape(name)}</dt><dd>{_prose(text)}</dd>" for name, text in entries)


def _prose(text: str) -> str:
    """Our own words, in which backticks mark a command."""
    return re.sub(r"`([^`]*)`", r"<code>\1</code>", escape(text))


def _list(items: Iterable[str]) -> str:
    return f"<ul>{''.join(f'<li>{_prose(item)}</li>' for item in items)}</ul>"


def _section(title: str, explanation: str, parts: Iterable[str]) -> str:
    return f"<h2>{escape(title)}</h2><p>{escape(explanation)}</p><div class='grid'>{''.join(parts)}</div>"


def _verdict(report: Report, row: dict[str, Any]) -> str:
    figures = (
        f"Medians: {row['us']:.1f} µs, {row['gbps']:.1f} of {row['roofline_gbps']:.1f} GB/s, spread "
        f"{row['spread']:.2f}, {row['isa']}{overall_note(row)}"
    ) + (f", {row['bits']:g} bits in groups of {row['group_size']:g}" if row.get("group_size") else "")
    return (
        f"<div class='verdict'><p>{escape(row['shape'])}: <b>{row['fraction']:.2f}</b> of the roofline</p>"
        f"<p>{_prose(verdict.limit(report, row))}</p><p class='quiet'>{escape(figures)}</p></div>"
    )


def _table(headings: list[str], rows: list[list[str]]) -> str:
    lines = [("th", headings), *(("td", row) for row in rows)]
    cells = ("".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) for tag, row in lines)
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"


def _token(whole: dict[str, Any]) -> str:
    about = f"{whole['model']}. {token.summary(whole)} {_ABOUT['parts']}"
    parts = _table(token.HEADINGS, token.table(whole))
    text = _section("Where a token's time goes (measured)", about, [parts])
    if whole.get("stages"):
        about = f"On {whole.get('threads') or 0:g} threads. {_ABOUT['stages']}"
        text += _section("A token's stages (measured)", about, [_table(stages.HEADINGS, stages.table(whole))])
    return text


def page(report: Report) -> str:
    results, model = report["results"], report["projection"]
    facts = _terms(describe(report["machine"]))
    origin = filter(
        None, [report["label"], report.get("host"), report["machine"]["cpu"], report["date"][:10]]
    )
    ladder = f"The baseline is blocks of 32 on Intel OpenMP, in {report['baseline_isa']}. {_ABOUT['ladder']}"
    target = f"{model['cores']:g} cores at {model['gbps']:g} GB/s"
    projection = plots.projection(report), f"<div><p>It assumes that:</p>{_list(model['assumptions'])}</div>"
    body = [
        f"<h1>Where the bandwidth goes</h1><p class='quiet'>{escape(' · '.join(origin))}</p>",
        f"<h2>Terms</h2><dl>{_terms(_TERMS.items())}</dl>",
        f"<h2>These timings are noisy</h2>{_list(noise)}" if (noise := verdict.noise(report)) else "",
        _section("Verdict", _ABOUT["verdict"], (_verdict(report, row) for row in results)),
        _token(report["token"]) if report.get("token") else "",
        f"<h2>What to change</h2>{_list(verdict.changes(report))}<h2>The machine</h2><dl>{facts}</dl>",
        _section("1. The roofline (measured)", _ABOUT["roofline"], [plots.roofline(report)]),
        _section("2. Bandwidth against threads (measured)", _ABOUT["threads"], [plots.scaling(report)]),
        _section("3. From the usual kernel to ours (measured)", ladder, map(plots.ladder, results)),
        _section("4. One call, by thread (measured)", _ABOUT["call"], map(plots.timeline, results)),
        _section(f"5. Projection for {target} (modelled)", _ABOUT["model"], projection),
    ]
    style = files("intelgemm._bench.report").joinpath("page.css").read_text()
    title = f"<title>intelgemm roofline: {escape(report['label'] or report['machine']['cpu'])}</title>"
    return f"{_HEAD}{title}<style>{style}</style></head><body>{''.join(body)}</body></html>\n"
