"""`intelgemm serve` against bare loops over the decoder, and against llama.cpp's server, in tokens/s.

The engines take turns, and a server is stopped between its own. All of it stays on the loopback address.
"""

import argparse
import http.client
import json
import random
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from statistics import median

import numpy as np

import intelgemm as ig

TOKENS, TURNS = 48, 5


def text(count):
    return random.choices(range(100, 4000), k=count)


def arrivals(port, prompt, count, until=lambda: False):
    """The time of the request, and then of each token. No answer stops early: a bias holds token 500."""
    body = {"prompt": prompt, "max_tokens": count, "stream": True, "temperature": 0, "logit_bias": {500: 100}}
    connection, times = http.client.HTTPConnection("127.0.0.1", port), [time.perf_counter()]
    connection.request("POST", "/v1/completions", json.dumps(body))
    for line in connection.getresponse():
        if line.startswith(b"data: {"):
            times.append(time.perf_counter())
        if until():
            break
    connection.close()
    return times[: count + 1]


def through_http(server, port, users):
    """It counts from when all the users have their first token."""
    server.send_signal(signal.SIGCONT)
    with ThreadPoolExecutor(users) as pool:
        runs = list(pool.map(lambda _: arrivals(port, text(8), TOKENS), range(users)))
    server.send_signal(signal.SIGSTOP)
    start = max(run[1] for run in runs)
    return sum(each > start for run in runs for each in run) / (max(run[-1] for run in runs) - start)


def bare(net, users):
    caches = [net.new_cache() for _ in range(users)]
    logits = net.step([text(8) for _ in caches], caches)
    start = time.perf_counter()
    for _ in range(TOKENS):
        logits = net.step(logits.argmax(1)[:, None].tolist(), caches)
    return users * TOKENS / (time.perf_counter() - start)


@contextmanager
def started(*line):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
    with subprocess.Popen([*line, "--host", "127.0.0.1", "--port", str(port)], **quiet) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    if len(arrivals(port, text(8), 2)) > 1:
                        break
                time.sleep(0.5)
            yield server, port
        finally:
            server.kill()


def waits(port):
    document = text(2000)
    first, second = (np.diff(arrivals(port, document + text(20), 1))[0] for _ in range(2))
    print(f"Two questions about 2000 tokens get their first token after {first:.2f} s and {second:.2f} s.")
    usual = np.median(np.diff(arrivals(port, text(8), TOKENS)[1:]))
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(lambda: time.sleep(0.5) or arrivals(port, text(4000), 1))
        longest = np.diff(arrivals(port, text(8), 4000, long.done)[1:]).max()
    print(f"While 4000 tokens are read, another user waits at most {longest / usual:.1f} usual gaps.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument(
        "--llama", nargs=2, metavar=("SERVER", "GGUF"), help="llama.cpp's server, and its file"
    )
    args = parser.parse_args()
    net = ig.Decoder.load(args.model)
    with ExitStack() as stack:
        ours, port = stack.enter_context(started(sys.executable, "-m", "intelgemm", "serve", args.model))
        waits(port)
        engines = {"a bare loop": partial(bare, net), "intelgemm serve": partial(through_http, ours, port)}
        if args.llama:
            flags = ["-m", args.llama[1], "-np", "8", "-c", "4096", "-t", str(len(net.team.cpus))]
            engines["llama.cpp"] = partial(through_http, *stack.enter_context(started(args.llama[0], *flags)))
        for users in (1, 8):
            turns = [[engine(users) for engine in engines.values()] for _ in range(TURNS)]
            for index, name in enumerate(engines):
                speed, share = (
                    median(turn[index] / (turn[0] if of else 1) for turn in turns) for of in (0, 1)
                )
                print(f"{users} at once, {name}: {speed:.1f} tokens/s, or {share:.2f} of the bare loop")


if __name__ == "__main__":
    main()
