"""vLLM in a venv of its own, and servers on the loopback address."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import entry_points, requires
from itertools import cycle
from pathlib import Path

import httpx2
import openai

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
VERSION = os.environ.get("INTELGEMM_VLLM_VERSION") or "0.36.0"
VENV = Path(os.environ.get("INTELGEMM_VLLM_VENV") or ROOT / ".venv-vllm" / VERSION)
VARIABLES = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


if VERSION.startswith("0.30."):
    VARIABLES["VLLM_USE_V2_MODEL_RUNNER"] = "0"


def set_up():
    """vLLM's source package, built with no device. intelgemm is this checkout, which must be built."""
    pip = [VENV / "bin/pip", "install", "--quiet"]
    if not (VENV / "bin/vllm").exists():
        subprocess.run([sys.executable, "-m", "venv", VENV], check=True)
        tools = [
            "setuptools>=77,<81",
            "setuptools-scm",
            "setuptools-rust",
            "wheel",
            "jinja2",
            "cmake",
            "ninja",
            "regex",
        ]
        subprocess.run([*pip, "torch==2.13.0", *tools], check=True)
        variables = os.environ | {"VLLM_TARGET_DEVICE": "empty", "VLLM_VERSION_OVERRIDE": VERSION}
        source = ["--no-binary=vllm", "--no-build-isolation", f"vllm=={VERSION}", "torch==2.13.0"]
        subprocess.run([*pip, *source], env=variables, check=True)
    subprocess.run([*pip, *(each for each in requires("intelgemm") if "extra" not in each)], check=True)
    # Installing the checkout again would compile it again, so only its entry point is copied.
    (site,) = VENV.glob("lib/python*/site-packages")
    (site / "intelgemm.pth").write_text(f"{ROOT}\n{HERE}\n")
    record = site / "plugins-0.dist-info"
    record.mkdir(exist_ok=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: plugins\nVersion: 0\n")
    (ours,) = entry_points(group="vllm.general_plugins", name="intelgemm")
    (record / "entry_points.txt").write_text(
        f"[{ours.group}]\n{ours.name} = {ours.value}\nstand_ins = stand_ins:register\n"
    )


@contextmanager
def _running(line, log, variables):
    environment = (
        {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | VARIABLES | variables
    )
    with log.open("w") as file:
        server = subprocess.Popen(
            line, env=environment, stdout=file, stderr=file, cwd=log.parent, start_new_session=True
        )
    try:
        yield server
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def _line(model, *flags):
    line = [VENV / "bin/vllm", "serve", model, "--served-model-name=model"]
    line += ["--max-model-len=256", "--kv-cache-memory-bytes=200000000", "--dtype=float32"]
    return [*line, '--compilation-config={"custom_ops": ["none"]}', *flags]


def _once_it_answers(client, logs):
    """`logs` has each server's. One that ends before the client is answered raises RuntimeError with it."""
    deadline = time.monotonic() + 600
    while True:
        with suppress(openai.APIConnectionError):
            client.models.list()
            return client
        if time.monotonic() > deadline or any(server.poll() is not None for server in logs):
            raise RuntimeError("".join(log.read_text()[-20000:] for log in logs.values()))
        time.sleep(1)


@contextmanager
def serving(model, log, *flags, **variables):
    """Gives a client."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    with _running(_line(model, "--host=127.0.0.1", f"--port={port}", *flags), log, variables) as server:
        yield _once_it_answers(client, {server: log})


@contextmanager
def serving_on(hosts, model, folder, *flags):
    """The same with a rank on each host. The client reaches the first through a file."""
    flags = *flags, f"--nnodes={len(hosts)}", f"--master-addr={hosts[0].address}"
    with ExitStack() as stack:
        api = Path(stack.enter_context(tempfile.TemporaryDirectory()), "api")
        logs = {}
        for rank, (host, cpu) in enumerate(zip(hosts, cycle(os.sched_getaffinity(0)))):
            line = _line(model, *flags, f"--node-rank={rank}", "--headless" if rank else f"--uds={api}")
            variables = host.variables() | {"VLLM_CPU_OMP_THREADS_BIND": str(cpu)}
            log = folder / f"host-{rank}.log"
            logs[stack.enter_context(_running([*host.prefix(), *line], log, variables))] = log
        through_file = httpx2.Client(transport=httpx2.HTTPTransport(uds=str(api)))
        client = openai.OpenAI(
            base_url="http://localhost/v1", api_key="none", max_retries=0, http_client=through_file
        )
        yield _once_it_answers(client, logs)
