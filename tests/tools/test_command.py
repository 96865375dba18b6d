"""The `intelgemm` command. These check what it says, never how fast anything is."""

import json
import re

import pytest
from helpers import command

import intelgemm as ig
from intelgemm import _cli as cli


def test_info_gives_a_reason_for_each_family_not_in_use():
    kernels = json.loads(command("info", "--json").stdout)["kernels"]
    assert kernels[ig.isas()[0]] == "in use"
    assert [name for name, state in kernels.items() if state in ("in use", "usable")] == ig.isas()
    text = command("info", INTELGEMM_ISA="portable").stdout
    for words in ("kernel amx", "huge pages", "node 0", "threads on CPUs", "weights"):
        assert words in text
    assert ("INTELGEMM_ISA forces" in text) == (len(ig.isas()) > 1)


def test_plan_for_a_xeon_on_any_cpu():
    said = command("plan", "mb1ic7168oc704", "mb256ic4096oc4096", "--xeon", INTELGEMM_ISA="portable").stdout
    assert re.findall(r"family +(\w+)", said) == ["vnni", "amx"]
    assert said.count("43 of 43") == 2


@pytest.mark.parametrize("name", cli._COMMANDS)
def test_every_command_has_its_help(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([name, "--help"])
    assert f"usage: intelgemm {name}" in capsys.readouterr().out


@pytest.mark.thorough
def test_bench_figures_agree_with_each_other():
    done = command("bench", "mb2ic1024oc512", "--threads", 2, "--seconds", 1, "--json")
    assert done.returncode == 0, done.stderr
    (row,) = json.loads(done.stdout)["results"]
    assert (row["shape"], row["threads"], row["cold"]) == ("mb2ic1024oc512", 2, True)
    assert row["isa"] in ig.isas()
    assert row["gbps"] == pytest.approx(1024 * 512 / row["us"] / 1e3, rel=0.02)
    assert row["roofline_gbps"] > 0 < row["fraction"]
    assert done.stderr == ""  # a pipe gets no progress


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["bench", "ic7168"], "must look like mb1ic7168oc704 or 1x7168:7168x704, got 'ic7168'"),
        (["bench", "mb0ic1oc1"], "mb must be from 1"),
        (["bench", "mb1ic200000oc1"], "ic must be from 1 to 131072, got 200000"),
        (["bench", "mb1ic100000oc900000000"], "has room for"),
        (["bench", "--threads", "0"], "threads must be from 1"),
        (["bench", "--threads", "many"], "many"),
        (["bench", "--node", "999"], "nodes with allowed CPUs"),
        (["bench", "--seconds", "nan"], "must be above 0"),
        (["bench", "--node", "0", "--all-nodes"], "not allowed with"),
        (["bench", "--prompt", "8"], "--prompt goes with --model"),
        (["bench", "--parts"], "--parts goes with --model"),
        (["bench", "--model", "deepseek-r1", "--tp", "0"], "tp must be from 1"),
        (["bench", "--model", "deepseek-r1", "--context", "32,long"], "a list such as 32,4096"),
        (["bench", "--model", "deepseek-r1", "--prompt", "0"], "--prompt must be from 1"),
        (["frobnicate"], "invalid choice"),
        ([], "required"),
    ],
)
@pytest.mark.thorough
def test_a_mistake_is_one_line_and_status_2(arguments, words):
    done = command(*arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert words in done.stderr
