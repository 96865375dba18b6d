"""One self-contained page: no script, and nothing from the network."""

import re
from collections.abc import Iterable
from html import escape
from importlib.resources import files

from intelgemm._bench import stages, token
from intelgemm._bench.facts import describe
from intelgemm._bench.records import Token
from intelgemm._bench.report import full, plots, verdict
from intelgemm._bench.report.data import Full, Projection, Report, Result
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
    "verdict": "Each shape is called from Python. The sentence under it names what limits it. Its fraction "
    "compares neighbouring turns, so on a busy machine it differs from the ratio of the two GB/s.",
    "parts": "Each part is summed over the layers. A part's first weights load during the part before it, so "
    "its own fraction can pass 1.",
    "stages": "A stage is work that must all be done before the next one starts. Waiting is the time in "
    "which a mean thread did not work. Much waiting with few bytes means that more cores do not help.",
    "costs": "The planner assumes these until it is tuned. They stand for a Xeon 6980P, "
    "and some are guesses. A stage is posted to the threads, and waited for, with no work in it.",
    "by threads": "On more and more cores of one node. The planned time is what the planner expected.",
    "race": "A matrix of 2048 x 7168 on one node, held as a decoder holds it, and in no cache. "
    "Where there is AMX, it runs against VNNI.",
    "roofline": "The black line rises with the memory bandwidth, and is flat at our kernels' best rate in "
    "cache. On the slope, more rows cost almost nothing; on the flat part, arithmetic sets the pace.",
    "threads": "A burst as short as one call pays for starting and joining the threads, so it is the ceiling "
    "for a single layer. A line that is still rising means that more cores would bring more bandwidth.",
    "ladder": "Each bar adds one change to the bar above. The first four read int8, and each bar counts its "
    "own bytes. The split matters on many cores, and look-ahead when there is other work between calls.",
    "call": "A call of median length. Threads wake, quantize the rows, stream their weights, reduce any "
    "partial sums, and wait for the others.",
    "projection": "This is a cost model for one sub-NUMA cluster of a Xeon 6980P, which was stored with the "
    "data. It is not a measurement, and uses none from this machine.",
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


def _row(tag: str, cells: list[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"


def _table(headings: list[str], rows: list[list[str]]) -> str:
    return "<table>" + _row("th", headings) + "".join(_row("td", row) for row in rows) + "</table>"


def _heading(report: Report) -> str:
    origin = [report["label"], report.get("host", ""), report["machine"]["cpu"], report["date"][:10]]
    line = " · ".join(part for part in origin if part)
    return f"<h1>Where the bandwidth goes</h1><p class='quiet'>{escape(line)}</p>"


def _verdict(report: Report, row: Result) -> str:
    figures = (
        f"Medians: {row['us']:.1f} µs, {row['gbps']:.1f} of {row['roofline_gbps']:.1f} GB/s, spread "
        f"{row['spread']:.2f}, {row['isa']}{overall_note(row)}"
    )
    if row.get("group_size"):
        figures += f", {row.get('bits', 8):g} bits in groups of {row['group_size']:g}"
    return (
        f"<div class='verdict'><p>{escape(row['shape'])}: <b>{row['fraction']:.2f}</b> of the roofline</p>"
        f"<p>{_prose(verdict.limit(report, row))}</p><p class='quiet'>{escape(figures)}</p></div>"
    )


def _token(timed: Token, title: str, summary: str) -> str:
    text = _section(title, f"{summary} {_ABOUT['parts']}", [_table(token.HEADINGS, token.table(timed))])
    if timed.get("stages"):
        about = f"On {timed.get('threads', 0):g} threads. {_ABOUT['stages']}"
        table = _table(stages.HEADINGS, stages.table(timed["stages"]))
        text += _section("A token's stages (measured)", about, [table])
    return text


def _full(measured: Full) -> list[str]:
    title = "A token and a prompt on the whole machine (measured)"
    summary = full.r1_summary(measured)
    return [
        _section("The same bits in every kernel family", full.bits_summary(measured), []),
        _section("Costs, measured and assumed", _ABOUT["costs"], [_table(*full.costs_table(measured))]),
        _token(measured["r1"]["token"], title, summary) if "r1" in measured else _section(title, summary, []),
        _section(
            "The headline shapes by threads (measured)",
            _ABOUT["by threads"],
            [_table(*full.threads_table(measured))],
        ),
        _section(
            "The two best families, by rows and bits (measured)",
            _ABOUT["race"],
            [_table(*each) for each in full.race_tables(measured)],
        ),
    ]


def _findings(report: Report) -> list[str]:
    sections = []
    noise = verdict.noise(report)
    if noise:
        sections.append(f"<h2>These timings are noisy</h2>{_list(noise)}")
    sections.append(
        _section("Verdict", _ABOUT["verdict"], [_verdict(report, row) for row in report["results"]])
    )
    if "token" in report:
        timed = report["token"]
        title = "Where a token's time goes (measured)"
        sections.append(_token(timed, title, f"{timed['model']}. {token.summary(timed)}"))
    if "full" in report:
        sections += _full(report["full"])
    return sections


def _projection(model: Projection) -> str:
    title = f"5. Projection for {model['cores']:g} cores at {model['gbps']:g} GB/s (modelled)"
    assumptions = f"<div><p>It assumes that:</p>{_list(model['assumptions'])}</div>"
    return _section(title, _ABOUT["projection"], [plots.projection(model), assumptions])


def _evidence(report: Report) -> list[str]:
    results = report["results"]
    ladder = f"The baseline is blocks of 32 on Intel OpenMP, in {report['baseline_isa']}. {_ABOUT['ladder']}"
    sections = [
        _section("1. The roofline (measured)", _ABOUT["roofline"], [plots.roofline(report)]),
        _section(
            "2. Bandwidth against threads (measured)", _ABOUT["threads"], [plots.scaling(report["scaling"])]
        ),
        _section("3. From the usual kernel to ours (measured)", ladder, map(plots.ladder, results)),
        _section("4. One call, by thread (measured)", _ABOUT["call"], map(plots.timeline, results)),
    ]
    if "projection" in report:
        sections.append(_projection(report["projection"]))
    return sections


def page(report: Report) -> str:
    body = [
        _heading(report),
        f"<h2>What to change</h2>{_list(verdict.changes(report))}",
        f"<h2>Terms</h2><dl>{_terms(_TERMS.items())}</dl>",
        *_findings(report),
        f"<h2>The machine</h2><dl>{_terms(describe(report['machine']))}</dl>",
        *_evidence(report),
    ]
    style = files("intelgemm._bench.report").joinpath("page.css").read_text()
    title = f"<title>intelgemm roofline: {escape(report['label'] or report['machine']['cpu'])}</title>"
    return f"{_HEAD}{title}<style>{style}</style></head><body>{''.join(body)}</body></html>\n"
