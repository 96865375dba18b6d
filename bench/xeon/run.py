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
import numpy as np
import stages
from costs import COSTS, Costs
from models import MODELS

NODE_OF_CPU = np.repeat(range(6), (43, 43, 42, 43, 43, 42)).tolist()
MAX_CONTEXT = 1 << 18
_BYTES_IN_FLIGHT = 2048  # of one core that streams weights


class Simulation:
    """A few layers of a model stand for all of them."""

    def __init__(self, library: ctypes.CDLL, model: str, cores: int, layers: int) -> None:
        import hollow  # only now, since it imports the package

        self._library = library
        self.cores, self.nodes, self.layers = cores, NODE_OF_CPU[cores - 1] + 1, layers
        self._variable(ctypes.c_int * len(NODE_OF_CPU), "node_of_cpu")[:] = NODE_OF_CPU
        self._variable(ctypes.c_int, "nodes").value = self.nodes
        library.xeon_start()
        self.whole = MODELS[model]
        changes = {"num_hidden_layers": layers, "vocab_size": 4096, "max_position_embeddings": MAX_CONTEXT}
        self._model = hollow.HollowModel(self.whole | changes, hollow.team_of(NODE_OF_CPU, cores))
        gc.collect()  # a layer that was freed later would wait for fibers that are not running

    def _variable(self, kind: type, name: str):
        return kind.in_dll(self._library, f"xeon_{name}")

    def token(self, context: int, costs: Costs) -> tuple[np.ndarray, float]:
        """The records as [layer, stage], and the nanoseconds that building a layer's program took."""
        values = np.hstack(astuple(costs)).tolist()
        self._variable(ctypes.c_double * len(values), "costs")[:] = values
        cache = self._model.cache(context)
        self._library.xeon_begin_token()
        self._model.net([1], cache)
        size = self._variable(ctypes.c_int, "record_count").value * stages.RECORD.itemsize
        records = np.frombuffer(self._variable(ctypes.c_char * size, "records"), stages.RECORD).copy()
        build_ns = self._variable(ctypes.c_double, "build_ns").value
        return stages.by_layer(records, self.layers), build_ns / self.layers

    def gbps(self, costs: Costs) -> float:
        return min(self.nodes * costs.node_gbps, self.cores * _BYTES_IN_FLIGHT / costs.dram[0])

    def layer_bytes(self, context: int) -> float:
        return self._model.bytes_in_layers(context) / self.layers


def modelled(simulation: Simulation, args: argparse.Namespace) -> tuple[dict, str]:
    costs, whole = COSTS[args.costs], simulation.whole
    layers, build_ns = simulation.token(args.context, costs)
    gbps = simulation.gbps(costs)
    if args.stages:
        stages.print_table(layers, simulation.cores, gbps)
    layer_ns = (layers["end"] - layers["start"]).sum(axis=1).mean() + build_ns
    memory_ns = simulation.layer_bytes(args.context) / gbps
    head_ns = whole["vocab_size"] * whole["hidden_size"] / gbps
    token_ns = whole["num_hidden_layers"] * layer_ns + head_ns
    figures = {
        "costs": args.costs,
        "fraction": (whole["num_hidden_layers"] * memory_ns + head_ns) / token_ns,
        "ms": token_ns / 1e6,
        "layer_us": layer_ns / 1e3,
        "memory_us": memory_ns / 1e3,
        "stages": layers.shape[1],
    }
    words = (
        "modelled with the {costs} costs: a token takes {ms:.2f} ms, or {fraction:.2f} of the roofline. "
        "A layer has {stages} stages and takes {layer_us:.0f} µs, of which memory needs {memory_us:.0f}."
    )
    return figures, words.format(**figures)


def on_the_real_clock(simulation: Simulation, args: argparse.Namespace) -> tuple[dict, str]:
    """Medians, since other processes may take the core. The first token only warms up."""
    tokens = [simulation.token(args.context, COSTS[args.costs]) for _ in range(6)][1:]
    layers = np.concatenate([layers for layers, _ in tokens])
    alone_ns = np.where(layers["shares"] == 1, layers["end"] - layers["start"], layers["serial"])
    build_us = np.median([build_ns for _, build_ns in tokens]) / 1e3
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
    if args.stages and (args.json or args.real):
        parser.error("--stages goes with neither --json nor --real")
    return args


def main() -> None:
    args = parse_arguments()
    os.environ.pop("INTELGEMM_ISA", None)
    library = extension.install(extension.build(args.build.resolve(), args.real))
    simulation = Simulation(library, args.model, args.cores, layers=6 if args.real else 3)
    figures, words = (on_the_real_clock if args.real else modelled)(simulation, args)
    if args.json:
        print(json.dumps({"model": args.model, "cores": args.cores, "context": args.context} | figures))
    else:
        print(f"{args.model} on {args.cores} cores at a context of {args.context}, {words}")
    sys.stdout.flush()
    os._exit(0)  # the fibers cannot be joined


if __name__ == "__main__":
    main()
