import os
import tempfile

import helpers  # noqa: F401  (it announces the emulator before anything asks about the CPU)
import pytest
from hypothesis import HealthCheck, settings

from intelgemm import _core
from intelgemm._machine.cpu import FAMILIES

# The user's own settings and tuning must not reach the tests.
for name in ("INTELGEMM_ISA", "INTELGEMM_NUM_THREADS", "OMP_NUM_THREADS"):
    os.environ.pop(name, None)
_scratch = tempfile.TemporaryDirectory()
os.environ["INTELGEMM_TUNING"] = os.path.join(_scratch.name, "tuning.json")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--thorough",
        action="store_true",
        help="also run the tests that are marked thorough; a missing emulator then fails",
    )
    parser.addoption(
        "--isa", help="run only the tests of these kernel families, as vnni,amx; a missing one fails"
    )


def pytest_configure(config):
    """Tests in the further tiers run only when `-m` or `--thorough` asks for them."""
    if not config.option.markexpr:
        left_out = ["slow", "vllm"] if config.getoption("thorough") else ["thorough", "slow", "vllm"]
        config.option.markexpr = " and ".join(f"not {tier}" for tier in left_out)


def family_of(item):
    return item.callspec.params.get("isa") if hasattr(item, "callspec") else None


def pytest_collection_modifyitems(config, items):
    if config.getoption("isa"):
        items[:] = [item for item in items if family_of(item) in config.getoption("isa").split(",")]
    else:
        items[:] = [item for item in items if not (family_of(item) and _core.refusal(family_of(item)))]


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("isa"):
        return
    elsewhere = "its kernels are tested under an emulator" + (
        "" if config.getoption("thorough") else " by --thorough"
    )
    for family in FAMILIES:
        if _core.refusal(family):
            terminalreporter.write_line(f"{family} cannot run here: {_core.refusal(family)}; {elsewhere}")


@pytest.fixture(params=FAMILIES)
def isa(request, monkeypatch):
    """Forces each kernel family that can run here, in turn."""
    assert not _core.refusal(request.param)
    monkeypatch.setenv("INTELGEMM_ISA", request.param)
    return request.param
