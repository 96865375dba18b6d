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
        "--every-family", action="store_true", help="fail if a family can be neither run nor emulated"
    )
    parser.addoption(
        "--isa", help="run only the tests of these kernel families, as vnni,amx; a missing one fails"
    )


def pytest_collection_modifyitems(config, items):
    if wanted := config.getoption("isa"):
        items[:] = [
            item
            for item in items
            if getattr(item, "callspec", None) and item.callspec.params.get("isa") in wanted.split(",")
        ]


@pytest.fixture(params=FAMILIES)
def isa(request, monkeypatch):
    """Forces each kernel family in turn."""
    if why := _core.refusal(request.param):
        assert not request.config.getoption("isa"), why
        pytest.skip(f"{request.param} cannot run natively: {why}; see core/test_core.py")
    monkeypatch.setenv("INTELGEMM_ISA", request.param)
    return request.param
