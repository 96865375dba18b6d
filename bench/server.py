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

TOKENS = 48
TURNS = 5


def random_tokens(count):
    return random.choices(range(100, 4000), k=count)


def arrivals(port, prompt, count, until=lambda: False):
    """The time of the request, and then of each token. No answer stops early: a bias holds token 500."""
    body = {"prompt": prompt, "max_tokens": count, "stream": True, "temperature": 0, "logit_bias": {500: 100}}
    body["draft"] = 0  # so dull a text would be easy to guess
    connection = http.client.HTTPConnection("127.0.0.1", port)
    times = [time.perf_counter()]
    connection.request("POST", "/v1/completions", json.dumps(body))
    for line in connection.getresponse():
        if line.startswith(b"data: {"):
            times.append(time.perf_counter())
        if until():
            break
    connection.close()
    return times[: count + 1]


def through_http(server, port, users):
    """The tokens/s of all the users, from when each has its first token."""
    server.send_signal(signal.SIGCONT)
    with ThreadPoolExecutor(users) as pool:
        runs = list(pool.map(lambda _: arrivals(port, random_tokens(8), TOKENS), range(users)))
    server.send_signal(signal.SIGSTOP)
    start = max(run[1] for run in runs)
    end = max(run[-1] for run in runs)
    return sum(arrival > start for run in runs for arrival in run) / (end - start)


def bare(net, users):
    """The tokens/s of a loop over the decoder's step."""
    caches = [net.new_cache() for _ in range(users)]
    logits = net.step([random_tokens(8) for _ in caches], caches)
    start = time.perf_counter()
    for _ in range(TOKENS):
        logits = net.step(logits.argmax(1)[:, None].tolist(), caches)
    return users * TOKENS / (time.perf_counter() - start)


@contextmanager
def started(*line):
    """A server's process and its port, once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
    with subprocess.Popen([*line, "--host", "127.0.0.1", "--port", str(port)], **quiet) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    if len(arrivals(port, random_tokens(8), 2)) > 1:
                        break
                time.sleep(0.5)
            yield server, port
        finally:
            server.kill()


def print_waits(port):
    document = random_tokens(2000)
    first, second = (np.diff(arrivals(port, document + random_tokens(20), 1))[0] for _ in range(2))
    print(f"Two questions about 2000 tokens get their first token after {first:.2f} s and {second:.2f} s.")
    usual = np.median(np.diff(arrivals(port, random_tokens(8), TOKENS)[1:]))

    def send_a_long_prompt():
        time.sleep(0.5)  # until the other user's answer has begun
        arrivals(port, random_tokens(4000), 1)

    with ThreadPoolExecutor(1) as pool:
        long_prompt = pool.submit(send_a_long_prompt)
        longest = np.diff(arrivals(port, random_tokens(8), 4000, until=long_prompt.done)[1:]).max()
    print(f"While 4000 tokens are read, another user waits at most {longest / usual:.1f} usual gaps.")


def race(engines, users):
    turns = [{name: engine(users) for name, engine in engines.items()} for _ in range(TURNS)]
    for name in engines:
        speed = median(turn[name] for turn in turns)
        share = median(turn[name] / turn["a bare loop"] for turn in turns)
        print(f"{users} at once, {name}: {speed:.1f} tokens/s, or {share:.2f} of the bare loop")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    about = "llama.cpp's server, and its file"
    parser.add_argument("--llama", nargs=2, metavar=("SERVER", "GGUF"), help=about)
    args = parser.parse_args()
    net = ig.Decoder.load(args.model)
    with ExitStack() as stack:
        ours, port = stack.enter_context(started(sys.executable, "-m", "intelgemm", "serve", args.model))
        print_waits(port)
        engines = {"a bare loop": partial(bare, net), "intelgemm serve": partial(through_http, ours, port)}
        if args.llama:
            program, gguf = args.llama
            flags = ["-m", gguf, "-np", "8", "-c", "4096", "-t", str(len(net.team.cpus))]
            theirs, their_port = stack.enter_context(started(program, *flags))
            engines["llama.cpp"] = partial(through_http, theirs, their_port)
        for users in (1, 8):
            race(engines, users)


if __name__ == "__main__":
    main()
