"""What the model notes of each stage of a token, and the table made of that."""

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

# costs.h has the same fields, in the same order. Times are in nanoseconds.
_NUMBERS = (
    "start",
    "serial",  # how long the caller took to come up with the stage
    "end",
    "shares",
    "busy_seats",  # those that read weights or keys, or mixed experts
    "bytes",  # of the weights or keys that it needs
    "products",  # of rows and weights
    "weights",  # the bytes that were multiplied
    "dram",  # the bytes that came from memory, look-ahead included
    "remote_weights",  # the bytes that a core read from another node
    "node_lines",  # lines that came from the core's own node, not counting weights and keys
    "socket_lines",
    "far_lines",
    "stall",  # the sum of all the cores' waits for such lines
    "prepare",  # the sum of their arithmetic on rows
    "longest_attend",  # the most that one core spent on attention's arithmetic
    "first_weight",  # the sum of the times until each busy core began
)
RECORD = np.dtype([("task", "S128"), *((name, "f8") for name in _NUMBERS)])


def kind_of(record: np.void) -> str:
    return record["task"].decode()


def by_layer(records: np.ndarray, layers: int) -> np.ndarray:
    """As [layer, stage]. The first and the last layer are left out, since their neighbours are no layers."""
    kinds = list(map(kind_of, records))
    head_stages = 3 if kinds[-3] == "quantize" else 2  # the last one checks the logits
    first_stages = kinds.count("embed") + kinds.count("rope table")
    return records[first_stages:-head_stages].reshape(layers, -1)[1:-1]


def print_table(layers: np.ndarray, seats: int, gbps: float) -> None:
    """README.md explains the columns."""
    rows = []
    for stage in layers.T:
        mean = {name: stage[name].mean() for name in _NUMBERS}
        wall = mean["end"] - mean["start"]
        memory = mean["dram"] / gbps
        counts = {"shares": mean["shares"], "busy": mean["busy_seats"]}
        times = {
            "wall": wall,
            "serial": mean["serial"],
            "memory": memory,
            "idle": wall - memory,
            "weights": mean["weights"] / gbps,
            "start": mean["first_weight"] / max(mean["busy_seats"], 1),
            "stall": mean["stall"] / seats,
            "prepare": mean["prepare"] / mean["shares"],
            "attend": mean["longest_attend"],
        }
        rows.append(
            {"stage": kind_of(stage[0])}
            | {name: f"{count:.0f}" for name, count in counts.items()}
            | {name: f"{ns / 1e3:.1f}" for name, ns in times.items()}
            | {name: f"{mean[f'{name}_lines'] / seats:.0f}" for name in ("node", "socket", "far")}
            | {"remote MB": f"{mean['remote_weights'] / 1e6:.1f}"}
        )
    table = Table(*rows[0], box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
    for row in rows:
        table.add_row(*row.values())
    Console(width=200).print(table)
