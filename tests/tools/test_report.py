"""The report, the baseline and the benchmark's files.

These check what is said, never how fast anything is.
"""

import copy
import csv
import io
import json
import signal
import subprocess
import sys
import time
from html.parser import HTMLParser
from pathlib import Path

import pytest
from helpers import TESTS, command, heed_ctrl_c, run_python

from intelgemm._bench.report import data, page, verdict
from intelgemm._bench.shape_files import parse_shapes

STORED = TESTS / "data/roofline-v1.json"  # every later release must draw it
HOSTILE = "<script>alert(1)</script> $x^{ =1+1"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, text):
        self.text += text


@pytest.mark.thorough
def test_a_report_is_measured_stored_and_drawn_again(tmp_path):
    done = command("roofline", "mb2ic1024oc512", "-o", tmp_path / "a.html", "--label", "mine")
    assert done.returncode == 0, done.stderr
    report = data.read(tmp_path / "a.json")
    assert (report["version"], "projection" in report) == (2, False)
    (row,) = report["results"]
    steps = [
        "baseline",
        "layout",
        "huge pages",
        "balanced split",
        "single dispatch",
        "prefetch",
        "look-ahead",
    ]
    assert [rung["step"] for rung in row["ladder"]] == steps
    assert {"quantize", "stream"} <= {span["activity"] for span in row["timeline"]["spans"]}
    assert all(
        0 <= span["start"] <= span["end"] <= row["timeline"]["us"] for span in row["timeline"]["spans"]
    )
    assert command("roofline", "--from", tmp_path / "a.json", "-o", tmp_path / "b.html").returncode == 0
    assert (tmp_path / "a.html").read_text() == (tmp_path / "b.html").read_text()


def test_version_1_is_read_whole():
    assert data.read(STORED) == json.loads(STORED.read_text())


def test_version_1_draws_and_its_text_stays_text(tmp_path):
    report = json.loads(STORED.read_text())
    report["host"] = report["label"] = report["machine"]["cpu"] = report["results"][0]["shape"] = HOSTILE
    (tmp_path / "r.json").write_text(json.dumps(report))
    assert command("roofline", "--from", tmp_path / "r.json", "-o", tmp_path / "r.html").returncode == 0
    page = Page(tmp_path / "r.html")
    assert page.text.count(HOSTILE) >= 7
    assert (page.tags.count("svg"), {"script", "link", "img"} & set(page.tags)) == (11, set())
    assert all(link.startswith("#") for link in page.links)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda report: report["machine"].update(huge_share=0.0), "Turn on huge pages"),
        (lambda report: report["machine"].update(cpu_quota=0.5), "Raise the CPU quota"),
        (
            lambda report: report["machine"]["kernels"].update(amx="Linux refused it"),
            "AMX is there but unused",
        ),
        (lambda report: report["results"][0].update(placement={"3": 9}), "weights are on node 3"),
        (lambda report: None, "Nothing is amiss"),
    ],
)
def test_advice(change, words):
    report = data.read(STORED)
    for row in report["results"]:
        row["spread"] = 0.05
    change(report)
    (advice,) = verdict.changes(report)
    assert words in advice


def test_a_warning_of_noise_comes_before_the_verdicts():
    report = data.read(STORED)
    report["results"][0]["spread"] = 0.3
    text = page.page(report)
    assert text.index("nothing else runs") < text.index("class='verdict'")


def test_what_limits_a_shape():
    report = data.read(STORED)
    row = copy.deepcopy(report["results"][0]) | {"fraction": 0.5}
    idle = {"us": 10.0, "spans": [{"activity": "stream", "start": 0, "end": 1}]}
    assert verdict.limit(report, row | {"fraction": 0.95}).startswith("Memory bandwidth")
    assert verdict.limit(report, row | {"mb": 64}).startswith("Arithmetic")
    assert verdict.limit(report, row | {"timeline": idle}).startswith("Fixed costs")
    assert "intelgemm tune" in verdict.limit(report, row)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"version": 1', '"version": 3', "its version is 3"),
        ('"peak_gops"', '"other"', "missing required field `peak_gops`"),
        ('"mb": 1,', '"mb": "x",', r"results\[0\].mb"),
    ],
)
def test_bad_data(tmp_path, old, new, words):
    (tmp_path / "r.json").write_text(STORED.read_text().replace(old, new))
    with pytest.raises(ValueError, match=words):
        data.read(tmp_path / "r.json")


@pytest.mark.parametrize(
    ("hidden", "arguments", "words"),
    [
        ("", ["roofline", "-o", "/nowhere/r.html"], "cannot write /nowhere/r.html"),
        ("", ["roofline", "mb1ic100000oc900000000"], "has room for"),
        ("", ["bench", "--csv", "/nowhere/r.csv"], "cannot write"),
        ("", ["bench", "--mb", "4-1"], "a list such as"),
        ("sys.modules['matplotlib'] = None", ["roofline"], "`report` extra"),
        ("intelgemm._machine.openmp.intel_library = lambda: None", ["bench", "--baseline"], "`openmp` extra"),
    ],
)
@pytest.mark.thorough
def test_a_mistake_comes_before_the_work(tmp_path, hidden, arguments, words):
    code = f"import sys, intelgemm._cli\n{hidden}\nsys.exit(intelgemm._cli.main({arguments}))"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n"), list(tmp_path.iterdir())) == (2, 1, [])
    assert words in done.stderr


@pytest.mark.thorough
def test_ctrl_c_leaves_no_file_and_no_process(tmp_path):
    line = [sys.executable, "-m", "intelgemm", "roofline", "mb1ic7168oc704", "-o", tmp_path / "r.html"]
    with subprocess.Popen(
        line,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=heed_ctrl_c,
    ) as run:
        baseline = None
        while baseline is None and run.poll() is None:
            time.sleep(0.05)
            baseline = next(iter(Path(f"/proc/{run.pid}/task/{run.pid}/children").read_text().split()), None)
        run.send_signal(signal.SIGINT)
        assert run.stderr.read() == "intelgemm roofline: interrupted\n"
    assert (run.returncode, list(tmp_path.iterdir()), Path(f"/proc/{baseline}").exists()) == (130, [], False)


def test_the_baseline_is_right():
    code = """
        import intelgemm as ig, reference as ref
        from intelgemm._bench import baseline, timing
        for ic, oc, threads in [(1100, 70, 2), (70, 300, 3), (2000, 33, 7)]:
            kernels = baseline.Kernels(ic, oc, 2, threads)
            _, weights = timing.random_weights(ic, oc, 2)
            for mb, variant in [(mb, variant) for mb in (1, 4, 37) for variant in baseline.VARIANTS]:
                x, knobs = ref.random_rows(mb, ic), ig.plan(min(mb, 4), ic, oc, threads=threads)._knobs
                ref.assert_same_bits(kernels.calls(variant, knobs)[1](x), ref.linear(x, *weights))
        print(ig._machine.openmp.loaded().name)
    """
    assert run_python(code) == "libiomp5.so"


@pytest.mark.thorough
def test_csv_with_lists_and_the_baseline():
    done = command(
        "bench",
        "--baseline",
        "--seconds=1",
        "--mb",
        "1-2",
        "--isa",
        "portable",
        "--label",
        "=1+1",
        "--csv",
        "1x1024:1024x512",
    )
    assert done.returncode == 0, done.stderr
    rows = list(csv.DictReader(io.StringIO(done.stdout)))
    assert [(row["mb"], row["isa"], row["label"]) for row in rows] == [
        (mb, "portable", "'=1+1") for mb in "12"
    ]
    columns = """shape mb ic oc isa threads us gbps roofline_gbps fraction spread kept overall predicted_us
    cold bits group_size baseline_us speedup cpu label"""
    assert list(rows[0]) == columns.split()
    assert all(float(row["speedup"]) > 0 for row in rows)
    assert parse_shapes(done.stdout.encode()) == [(1, 1024, 512), (2, 1024, 512)]


@pytest.mark.parametrize(
    "content",
    [
        b"mb1ic7168oc704\nMB4_IC352_OC7168\n",
        b'# from benchdnn\r\n\r\n1x7168:7168x704_n"up"  # gate too\r\n4X352:352X7168:4x7168\r\n',
        b"mb1ic7168oc704, mb4ic352oc7168",
        "\ufeffmb1ic7168oc704\nmb4ic352oc7168".encode("utf-16-be"),
        "# \u00e9\u20ac\u00df\u00fc\n1\u00d77168:7168\u00d7704\nmb4ic352oc7168\n".encode("cp1252"),
        "# \u5f62\u72b6 \U0001f600\n1\u00d77168:7168\u00d7704\nmb4ic352oc7168\n".encode(),
        "mb;ic;oc\n1;7\u00a0168;704\n4;352;7\u00a0168\n".encode("cp1252"),
        b"\xef\xbb\xbfmb,ic,oc\r\n1,7.168E+03,704\r\n,,\r\n4,352,7168\r\n",
        b"sep=;\nMy shapes;;\nName;N;K;M\ncaf\xe9 #1;704;7.168;1\ndown;7168,0;352;4\n",
        'Batch Size\tin_features\tout_features\n1\t"7,168"\t704\n4\t352\t7168\n'.encode("utf-16"),
        b"| mb | ic | oc |\n|---|---|---|\n| 1 | 7168 | 704 |\n| 4 | 352 | 7168 |\n",
        b"  mb   ic    oc\n   1 7168   704\n   4  352  7168\n",
        b"note,shape\nup,mb1ic7168oc704\ndown,4x352:352x7168\n",
    ],
)
def test_shape_files(content):
    assert parse_shapes(content) == [(1, 7168, 704), (4, 352, 7168)]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"\n1,7168,704\n", "line 2: .*which size is which"),
        (b"1x7168x704\n", "line 1: .*which size is which"),
        (b"mb1ic1oc1\n\n1x7168:704x7168\n", "line 3: .*do not fit"),
        (b"mb1ic1oc1\nmb1ic1\n", "line 2: a shape must look like"),
        (b"mb,ic,oc\n1,7,168,704\n", "line 2: it has 4 cells"),
        (b"mb;ic;oc\n1;4.000;704\n", "line 2: .*decimal or thousands"),
        (b"mb,ic,oc\n1,,704\n", "line 2: ic must be a whole number"),
        (b"mb,m,ic,oc\n", "line 1: more than one column could be mb"),
        (b"a,b,c\n1,2,3\n", "line 1: .*no header"),
        (b"name,mb,ic,oc\nup,1,2,3\nTotal,1,2,3\n", "line 3: .*totals"),
        (b"# nothing\n", "no shape"),
    ],
)
def test_a_bad_shape_file(content, words):
    with pytest.raises(ValueError, match=words):
        parse_shapes(content)
