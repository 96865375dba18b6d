"""The decoder against llama.cpp, in tokens/s. It needs `pip install llama-cpp-python`, built for this CPU.

Each engine has a process, which is stopped between its turns. llama.cpp runs with and without flash
attention, and the faster counts.
"""

import argparse
import os
import sys
from contextlib import ExitStack
from statistics import median
from time import perf_counter

from peers import SETUP

import intelgemm as ig
from intelgemm._bench import rival

TEXT = [20 + index * 7919 % 4000 for index in range(2048)]
# The tokens in the cache, the tokens of a call, the calls of a turn, and the turns.
CASES = {
    "decode after 32": (32, 1, 8, 15),
    "decode after 1920": (1920, 1, 8, 15),
    "a prompt of 512": (0, 512, 1, 3),
}


def ours(source):
    net = ig.Decoder.load(source)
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


def serve(engine, source, threads):
    append = ours(source) if engine == "ours" else theirs(source, engine == "flash", int(threads))
    filled = set()

    def microseconds(request):
        context, width, calls, _ = CASES[request.strip()]
        if context and (
            context not in filled or context < 512
        ):  # llama.cpp cannot cut a recurrent state back
            append(0, TEXT[:context])
            filled.add(context)
        times = []
        for kept in range(context, context + calls):
            start = perf_counter()
            append(kept, TEXT[kept : kept + width])
            times.append((perf_counter() - start) * 1e6 / width)
        return median(times)

    rival.serve(microseconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", help="the file that both engines read")
    parser.add_argument("--ours", help="a checkpoint for intelgemm to read in its place")
    args, threads = parser.parse_args(), str(len(ig.Team().cpus))
    engines = {
        "ours": (args.ours or args.gguf, {"OPENBLAS_NUM_THREADS": "1"}),
        "plain": (args.gguf, SETUP),
        "flash": (args.gguf, SETUP),
    }
    with ExitStack() as stack:
        turns = []
        for name, (source, variables) in engines.items():
            line = [sys.executable, __file__, "--serve", name, source, threads]
            turns.append(stack.enter_context(rival.process(name, line, os.environ | variables)))
            turns[-1](next(iter(CASES)))  # it loads now, and not during another's turn
        for case, (*_, count) in CASES.items():
            own, *others = zip(*([turn(case) for turn in turns] for _ in range(count)), strict=True)
            best = min(others, key=median)
            lead = median(other / mine for other, mine in zip(best, own, strict=True))
            print(
                f"{case:18}{1e6 / median(own):7.1f} against {1e6 / median(best):6.1f}: {lead:.2f} "
                "times as fast"
            )


if __name__ == "__main__":
    serve(*sys.argv[2:]) if "--serve" in sys.argv else main()
