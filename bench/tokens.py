"""The decoder against llama.cpp, in tokens/s. It needs `pip install llama-cpp-python`, built for this CPU.

Each engine has a process, which is stopped between its turns. llama.cpp runs with and without flash
attention, and the faster counts.
"""

import argparse
import os
import sys
from contextlib import ExitStack
from functools import partial
from statistics import median
from time import perf_counter
from typing import NamedTuple

from peers import SETUP

import intelgemm as ig
from intelgemm._bench import rival, timing

TEXT = [20 + index * 7919 % 4000 for index in range(2048)]


class Case(NamedTuple):
    context: int  # the tokens in the cache
    tokens: int  # of a call
    calls: int  # of a turn
    turns: int


CASES = {
    "decode after 32": Case(context=32, tokens=1, calls=8, turns=15),
    "decode after 1920": Case(context=1920, tokens=1, calls=8, turns=15),
    "a prompt of 512": Case(context=0, tokens=512, calls=1, turns=3),
}


# Each engine gives a function that keeps the first `kept` tokens of its cache, and appends others.
def ours(source, bits):
    net = ig.Decoder.load(source, bits=bits)
    cache = net.new_cache()

    def append(kept, tokens):
        cache.truncate(kept)
        net(tokens, cache)

    return append


def theirs(path, flash, threads):
    from llama_cpp import Llama

    options = {"n_threads": threads, "n_threads_batch": threads, "use_mmap": False, "verbose": False}
    model = Llama(path, n_ctx=len(TEXT), flash_attn=flash, **options)

    def append(kept, tokens):
        if not kept:
            model._ctx.kv_cache_clear()
        model.n_tokens = kept
        model.eval(tokens)

    return append


def serve(engine, source, threads, bits):
    append = ours(source, bits) if engine == "ours" else theirs(source, engine == "flash", threads)
    held = {}  # by context

    def microseconds(request):
        case = CASES[request.strip()]
        # llama.cpp cannot cut a recurrent state back, so a short context is filled anew. A long one grows.
        if case.context < 512 or case.context not in held:
            held[case.context] = case.context
            if case.context:
                append(0, TEXT[: case.context])
        first = held[case.context]
        held[case.context] += case.calls
        times = []
        for kept in range(first, first + case.calls):
            start = perf_counter()
            append(kept, TEXT[kept : kept + case.tokens])
            times.append((perf_counter() - start) * 1e6 / case.tokens)
        return median(times)

    rival.serve(microseconds)


def race(name, engines):
    """`engines` has a function for each, which runs one turn of the named case."""
    timers = {engine: partial(turn, name) for engine, turn in engines.items()}
    us = timing.alternate(timers, seconds=0, rounds=CASES[name].turns)
    theirs_us = min(us["plain"], us["flash"], key=median)
    lead = timing.ratio(theirs_us, us["ours"]).median
    speeds = f"{1e6 / median(us['ours']):7.1f} against {1e6 / median(theirs_us):6.1f}"
    print(f"{name:18}{speeds}: {lead:.2f} times as fast")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", help="the file that both engines read")
    parser.add_argument("--ours", help="a checkpoint for intelgemm to read in its place")
    parser.add_argument("--bits", type=int, default=0, help="for intelgemm (default: the checkpoint's own)")
    args = parser.parse_args()
    threads = str(len(ig.Team().cpus))
    set_ups = {
        "ours": (args.ours or args.gguf, {"OPENBLAS_NUM_THREADS": "1"}),
        "plain": (args.gguf, SETUP),
        "flash": (args.gguf, SETUP),
    }
    with ExitStack() as stack:
        engines = {}
        for engine, (source, variables) in set_ups.items():
            line = [sys.executable, __file__, "--serve", engine, source, threads, str(args.bits)]
            engines[engine] = stack.enter_context(rival.process(engine, line, os.environ | variables))
            engines[engine]("decode after 32")  # it loads now, and not during another's turn
        for name in CASES:
            race(name, engines)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--serve", engine, source, threads, bits]:
            serve(engine, source, int(threads), int(bits) or None)
        case _:
            main()
