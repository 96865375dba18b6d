"""A token of a large model on a Xeon 6980P, in virtual time. Its times are modelled: see README.md."""

import argparse
import ctypes
import gc
import json
import os
import sys
from dataclasses import astuple
from pathlib import Path

import extension
import guessing
import numpy as np
import stages
from costs import COSTS, Costs
from models import MODELS

NODE_OF_CPU = np.repeat(range(6), (43, 43, 42, 43, 43, 42)).tolist()
MAX_CONTEXT = 1 << 18
MAX_ROWS = 256  # more rows would run in several passes
_BLOCK_KEYS = 64
_BYTES_A_WEIGHT = {8: 1, 4: 4.5 / 8}
_BYTES_IN_FLIGHT = 2048  # of one core that streams weights


def _layers_to_run(args: argparse.Namespace) -> int:
    if args.real:
        return 6
    return 3 if args.prompt else 5


class Simulation:
    """A few layers of a model stand for all of them."""

    def __init__(self, library: ctypes.CDLL, args: argparse.Namespace) -> None:
        import hollow  # only now, since it imports the package

        self._library = library
        self._context = args.context
        self.sequences = args.rows
        self.tokens_each = args.prompt or 1 + args.guesses
        self._is_prompt = args.prompt is not None
        self.rows = self.sequences * self.tokens_each
        self.cores = args.cores
        self.nodes = NODE_OF_CPU[args.cores - 1] + 1
        self.layers = _layers_to_run(args)
        self._variable(ctypes.c_int * len(NODE_OF_CPU), "node_of_cpu")[:] = NODE_OF_CPU
        self._variable(ctypes.c_int, "nodes").value = self.nodes
        library.xeon_start()
        self.whole = MODELS[args.model]
        changes = {
            "num_hidden_layers": self.layers,
            "vocab_size": 4096,
            "max_position_embeddings": 2 * MAX_CONTEXT,
        }
        team = hollow.team_of(NODE_OF_CPU, self.cores, self.rows)
        self._model = hollow.HollowModel(self.whole | changes, team, args.bits)
        gc.collect()  # a layer that was freed later would wait for fibers that are not running

    def _variable(self, kind: type, name: str):
        return kind.in_dll(self._library, f"xeon_{name}")

    def _step(self, costs: Costs, context: int) -> tuple[np.ndarray, float]:
        values = np.hstack(astuple(costs)).tolist()
        self._variable(ctypes.c_double * len(values), "costs")[:] = values
        caches = [self._model.cache(context) for _ in range(self.sequences)]
        self._library.xeon_begin_token()
        self._model.net.step([[1] * self.tokens_each] * self.sequences, caches)
        size = self._variable(ctypes.c_int, "record_count").value * stages.RECORD.itemsize
        records = np.frombuffer(self._variable(ctypes.c_char * size, "records"), stages.RECORD).copy()
        build_ns = self._variable(ctypes.c_double, "build_ns").value
        return stages.by_layer(records, self.layers), build_ns / self.layers

    def steps(self, costs: Costs, count: int) -> tuple[np.ndarray, float]:
        """The records as [layer, stage], and the nanoseconds that building the program took for each layer.

        A prompt builds its whole program. A token finds it kept, but fits its attention anew whenever a
        sequence starts a block of keys.
        """
        if self._is_prompt:
            return self._step(costs, self._context)
        self._step(costs, self._context + _BLOCK_KEYS)
        (_, refit_ns), *others = [self._step(costs, self._context) for _ in range(1 + count)]
        kept_ns = np.median([build_ns for _, build_ns in others])
        refits = 1 - (1 - 1 / _BLOCK_KEYS) ** self.rows
        return np.concatenate([layers for layers, _ in others]), kept_ns + refits * (refit_ns - kept_ns)

    def gbps(self, costs: Costs) -> float:
        return min(self.nodes * costs.node_gbps, self.cores * _BYTES_IN_FLIGHT / costs.dram[0])

    def layer_bytes(self) -> float:
        return self._model.bytes_in_layers(self._context) / self.layers


def _busy_cores(layers: np.ndarray) -> float:
    """Their mean number over time."""
    durations = layers["end"] - layers["start"]
    return (layers["busy_seats"] * durations).sum() / durations.sum()


def _attending_cores(layers: np.ndarray) -> float:
    attending = [stage for stage in layers.T if stages.kind_of(stage[0]) in ("attend", "delta rule")]
    return max(stage["busy_seats"].mean() for stage in attending)


def modelled(simulation: Simulation, args: argparse.Namespace) -> tuple[dict, str]:
    """A whole step's figures, and the chief ones in words."""
    costs = COSTS[args.costs]
    whole = simulation.whole
    layers, build_ns = simulation.steps(costs, 1)
    gbps = simulation.gbps(costs)
    if args.stages:
        stages.print_table(layers, simulation.cores, gbps)

    def per_layer(field: str) -> float:
        return layers[field].sum(axis=1).mean()

    # With several rows, the experts in use depend on the routing.
    memory_ns = (simulation.layer_bytes() if simulation.rows == 1 else per_layer("bytes")) / gbps
    limit_ns = max(memory_ns, per_layer("products") / simulation.cores / costs.amx_products)
    # Look-ahead may have moved some of these layers' reading into the layer before. They are charged for it.
    moved_ns = max(memory_ns - per_layer("dram") / gbps, 0)
    layer_ns = per_layer("end") - per_layer("start") + moved_ns + build_ns
    head_ns = whole["vocab_size"] * whole["hidden_size"] * _BYTES_A_WEIGHT[args.bits] / gbps
    token_ns = whole["num_hidden_layers"] * layer_ns + head_ns
    figures = {
        "costs": args.costs,
        "fraction": (whole["num_hidden_layers"] * limit_ns + head_ns) / token_ns,
        "ms": token_ns / 1e6,
        "layer_us": layer_ns / 1e3,
        "memory_us": memory_ns / 1e3,
        "stages": layers.shape[1],
        "busy_cores": _busy_cores(layers),
        "attending_cores": _attending_cores(layers),
        "far_lines": per_layer("far_lines"),
        "remote_share": per_layer("remote_weights") / per_layer("bytes"),
    }
    words = (
        "modelled with the {costs} costs: a step takes {ms:.2f} ms, or {fraction:.2f} of the roofline. "
        "A layer has {stages} stages and takes {layer_us:.0f} µs, of which memory needs {memory_us:.0f}."
    )
    if not args.guesses:
        return figures, words.format(**figures)
    more_figures, more_words = guessing.with_guesses(args, figures, gbps)
    return figures | more_figures, f"{words.format(**figures)} {more_words}"


def on_the_real_clock(simulation: Simulation, args: argparse.Namespace) -> tuple[dict, str]:
    """Medians, since other processes may take the core."""
    layers, build_ns = simulation.steps(COSTS[args.costs], 5)
    alone_ns = np.where(layers["shares"] == 1, layers["end"] - layers["start"], layers["serial"])
    build_us = build_ns / 1e3
    figures = {"serial_us": build_us + np.median(alone_ns, axis=0).sum() / 1e3, "build_us": build_us}
    words = (
        "on this CPU's clock, with cold caches: one thread works alone for {serial_us:.1f} µs in a layer, "
        "of which {build_us:.1f} build the program."
    )
    return figures, words.format(**figures)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("cores", type=int, help="43 are one node, 128 one socket, and 256 the machine")
    parser.add_argument("context", type=int, nargs="?", default=32, help="tokens in the cache (default: 32)")
    parser.add_argument("--rows", type=int, default=1, help="sequences that decode together (default: 1)")
    parser.add_argument("--prompt", type=int, metavar="N", help="run N tokens of one sequence")
    parser.add_argument("--guesses", type=int, choices=range(16), default=0, metavar="N", help="in each step")
    about = "the chance that a guess is right, if those before it are (default: %(default)s)"
    parser.add_argument("--kept", type=float, default=0.8, metavar="P", help=about)
    parser.add_argument("--drafter", choices=MODELS, help="default: a prediction layer")
    parser.add_argument("--bits", type=int, choices=_BYTES_A_WEIGHT, default=8, help="4 has groups of 32")
    parser.add_argument("--costs", choices=COSTS, default="mid", help="default: mid")
    parser.add_argument("--real", action="store_true", help="time the caller's serial work on the real clock")
    parser.add_argument("--stages", action="store_true", help="print a table of one layer's stages")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--build", type=Path, default=extension.ROOT / "build/xeon", metavar="FOLDER")
    args = parser.parse_args()
    if not 1 <= args.cores <= len(NODE_OF_CPU):
        parser.error(f"cores must be from 1 to {len(NODE_OF_CPU)}, got {args.cores}")
    if not 0 <= args.context < MAX_CONTEXT:
        parser.error(f"context must be from 0 to {MAX_CONTEXT - 1}, got {args.context}")
    if not all(1 <= count <= MAX_ROWS for count in (args.rows, args.prompt) if count is not None):
        parser.error(f"--rows and --prompt must be from 1 to {MAX_ROWS}")
    if args.prompt and args.rows > 1:
        parser.error("--prompt runs one sequence, so it takes no --rows")
    if args.guesses and (args.prompt or args.rows > 1 or args.real):
        parser.error("--guesses goes with none of --prompt, --rows and --real")
    if not 0 <= args.kept <= 1:
        parser.error(f"--kept must be from 0 to 1, got {args.kept}")
    if args.stages and (args.json or args.real):
        parser.error("--stages goes with neither --json nor --real")
    return args


def exit_at_once(*error) -> None:
    """Freeing a model would wait for ever for fibers that are not running."""
    sys.__excepthook__(*error)
    os._exit(1)


def main() -> None:
    sys.excepthook = exit_at_once
    args = parse_arguments()
    os.environ.pop("INTELGEMM_ISA", None)
    library = extension.install(extension.build(args.build.resolve(), args.real))
    simulation = Simulation(library, args)
    measure = on_the_real_clock if args.real else modelled
    figures, words = measure(simulation, args)
    if args.json:
        print(json.dumps({"model": args.model, "cores": args.cores, "context": args.context} | figures))
    else:
        print(f"{args.model} on {args.cores} cores at a context of {args.context}, {words}")
    sys.stdout.flush()
    os._exit(0)  # the fibers cannot be joined


if __name__ == "__main__":
    main()
