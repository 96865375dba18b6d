"""The C++ core without Python: its programs, and its kernels on CPUs that only an emulator has."""

import re
import shutil
import subprocess
import sys

import pytest
from core_build import ON_X86, EmulatorMissingError, build, digests, output
from helpers import TESTS

import intelgemm as ig

pytestmark = pytest.mark.thorough

MISSING = [family for family in ("amx", "vnni", "avxvnni", "avx512") if ON_X86 and family not in ig.isas()]
# Of the first 120 cases: int8 layers, whose digest is that of c2d67bd; layers with groups; int8+; decoders;
# levels and exact groups.
RELEASED_DIGEST = "4111f2228b4acb9e 9b95a5c0c6808dee f3975427dd011d52 eaad4134bcab79fd 5110b056a9ccdaf4"


@pytest.fixture(scope="module")
def core(tmp_path_factory):
    return build(tmp_path_factory.mktemp("core"))


@pytest.fixture
def emulated(request):
    """Runs an emulator. One that is not there is a skip, except with --thorough."""

    def run(*line):
        try:
            return output(*line)
        except EmulatorMissingError as error:
            stop = pytest.fail if request.config.getoption("thorough") else pytest.skip
            stop(f"{', '.join(MISSING)} could not be tested: {error}")

    return run


@pytest.mark.parametrize("modes", [[], ["FOREIGN_FLOAT_MODES=1"]], ids=["default", "foreign"])
def test_the_released_bits(core, modes):
    assert digests(output("env", *modes, core / "check", "120")) == dict.fromkeys(ig.isas(), RELEASED_DIGEST)


@pytest.mark.parametrize("threads", ["2", "5"])
@pytest.mark.parametrize(
    "case",
    [
        "chosen_by_an_earlier_stage",
        "loads_the_next_stage",
        "loads_several_stages",
        "does_each_chore_once",
        "notices_a_rest_that_is_none",
        "keeps_early_openmp_threads",
        "survives_a_failed_description",
    ],
)
def test_a_program(core, case, threads):
    done = subprocess.run([core / "stages", case, threads], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_an_indexers_selection(core):
    done = subprocess.run([core / "selecting"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.skipif(not MISSING or "avx512" in MISSING, reason="for CPUs with AVX-512 but not every family")
def test_the_shipped_kernels_under_the_emulator(emulated):
    line = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--thorough",
        TESTS / "kernels",
        TESTS / "layers/test_fused.py",
    ]
    line += [TESTS / "decoder/test_same_bits.py"]
    said = emulated(TESTS / "xeon-emulator/run", *line, "--isa", ",".join(MISSING))
    assert int(re.search(r"(\d+) passed", said)[1]) >= 31 * len(MISSING)


@pytest.mark.skipif("avx512" not in MISSING, reason="for CPUs without AVX-512")
def test_the_core_in_bochs(core, emulated):
    """The guest sets FOREIGN_FLOAT_MODES."""
    said = emulated(sys.executable, TESTS / "bochs-guest/run.py", core / "check", "48", *MISSING)
    want = digests(output(core / "check", "48", "portable"))["portable"]
    assert digests(said) == dict.fromkeys(MISSING, want)


@pytest.mark.skipif("amx" not in MISSING, reason="only the emulator counts instructions")
def test_tiles_do_a_prompt(core, emulated, tmp_path):
    if "avx512" in MISSING:
        said = emulated(sys.executable, TESTS / "bochs-guest/run.py", core / "tiles", "/counts")
    else:
        said = emulated(TESTS / "xeon-emulator/run", core / "tiles", tmp_path / "counts")
    counts = {tuple(words[:3]): int(words[3]) for words in map(str.split, said.splitlines()) if words}
    # Half of 256 queries see one block of keys, and half see two. A tile takes 16 queries and 16 channels.
    tiles = (128 + 2 * 128) // 16 * 4
    for kind, key_parts in (("grouped", 1), ("latent", 2)):
        for planes, products in (("1", 1), ("2", 3)):
            assert counts[kind, planes, "tdpbsud"] == tiles * products * key_parts  # the scores
            assert counts[kind, planes, "tdpbusd"] == tiles * products  # the values
            assert counts.get((kind, planes, "vpdpbusd"), 0) == 0
    # Levels take as many tiles as int8 does, and groups of any size twice as many.
    for weights, planes in (("int8", 1), ("levels", 1), ("groups", 2), ("small-groups", 2)):
        assert counts["weights", weights, "tdpbsud"] == 64 // 16 * 32 // 16 * 512 // 64 * planes
        assert counts.get(("weights", weights, "vpdpbusd"), 0) == 0
        assert counts["compared", weights, "tdpbsud"] > 0  # and it had the portable family's bits
        if "vnni" in MISSING:  # the emulator cannot count what the host runs itself
            assert counts["compared", weights, "vpdpbusd"] > 0  # it had outliers


@pytest.mark.skipif(not ON_X86 or not shutil.which("qemu-x86_64"), reason="needs qemu-user on x86-64")
@pytest.mark.parametrize(("cpu", "families"), [("Haswell", ["avx2", "portable"]), ("core2duo", ["portable"])])
def test_the_core_on_an_older_cpu(core, cpu, families):
    want = digests(output(core / "check", "200", "portable"))["portable"]
    assert digests(output("qemu-x86_64", "-cpu", cpu, core / "check", "200")) == dict.fromkeys(families, want)


def test_a_short_soak(core):
    assert int(output(core / "soak", "50000").split()[0]) >= 50000
