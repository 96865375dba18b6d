"""Tokens/s of a vLLM server with and without the plugin, on the build that `./run test -m vllm` sets up."""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from time import perf_counter

sys.path.append(str(Path(__file__).parents[1] / "tests/serving"))
import servers

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TOKENS = 48
SET_UPS = {
    "float32": [],
    "bfloat16": ["--dtype=bfloat16"],
    "intelgemm": ["--quantization=intelgemm"],
}


def tokens_per_second(client, requests):
    def ask(index):
        client.completions.create(
            model="model",
            prompt=[100 + index] * 8,
            max_tokens=TOKENS,
            extra_body={"ignore_eos": True},
            temperature=0,
        )

    with ThreadPoolExecutor(requests) as pool:
        start = perf_counter()
        list(pool.map(ask, range(requests)))
        return requests * TOKENS / (perf_counter() - start)


if __name__ == "__main__":
    servers.set_up()
    for name, flags in SET_UPS.items():
        with (
            tempfile.TemporaryDirectory() as folder,
            servers.serving(
                MODEL, Path(folder, "log"), "--enforce-eager", *flags, VLLM_CPU_NUM_OF_RESERVED_CPU="0"
            ) as client,
        ):
            speeds = [median(tokens_per_second(client, requests) for _ in range(3)) for requests in (1, 4)]
        print(f"{name:10} {speeds[0]:.1f} tokens/s for one request, and {speeds[1]:.1f} for four", flush=True)
