"""Counts the products a cycle of each AMX loop, from its compiled instructions. Nothing is timed.

It needs g++, objdump and an x86-64 CPU with AVX2.
"""

import argparse
import json
import subprocess
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from timing import cycles
from tracing import traces

HERE = Path(__file__).parent
CPP = HERE.parents[1] / "cpp"
TILE_PRODUCTS = 16 * 16 * 64
# With these the compiler copies no structure through registers that the trace steps over.
TRACEABLE = ["-mmove-max=256", "-mstore-max=256", "-fno-tree-slp-vectorize", "-Wa,-O2"]


def build(folder: Path) -> Path:
    flags = json.loads((CPP / "flags.json").read_text())
    compiler = ["g++", "-std=c++17", f"-I{CPP}", "-ffunction-sections", *flags["all"]]
    amx = [*flags["x86_64"]["amx"], *flags["gcc_kernels"], *TRACEABLE]
    kernels = [*sorted(CPP.glob("kernels/*/amx.cpp")), HERE / "attending.cpp"]
    others = [
        HERE / "cases.cpp",
        *(CPP / f"formats/{name}.cpp" for name in ("int8", "levels", "groups", "units")),
    ]

    def compiled(source: Path) -> Path:
        target = folder / f"{source.parent.name}-{source.stem}.o"
        subprocess.run(
            [*compiler, *(amx if source in kernels else []), "-c", source, "-o", target], check=True
        )
        return target

    with ThreadPoolExecutor() as pool:
        objects = list(pool.map(compiled, kernels + others))
    subprocess.run([*compiler, "-static", "-Wl,--gc-sections", *objects, "-o", folder / "cases"], check=True)
    return folder / "cases"


def rates(program: Path) -> dict[str, dict[str, int]]:
    """By loop, and by its rows or queries."""
    found = defaultdict(dict)
    for line, trace in traces(program):
        name, rows, products, tile_products = line.split("\t")
        multiplies = sum(instruction.name.startswith("tdp") for instruction in trace)
        if multiplies * TILE_PRODUCTS != int(tile_products):
            raise SystemExit(f"{name}: the trace went astray, and has {multiplies} multiplies of tiles")
        found[name][rows] = round(int(products) / cycles(trace))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        found = rates(build(Path(folder)))
    if args.json:
        print(json.dumps(found))
        return
    print("Counted products a cycle, of a peak of 1024:")
    for name, by_rows in found.items():
        print(f"{name}: {', '.join(f'{rate} with {rows} rows' for rows, rate in by_rows.items())}")


if __name__ == "__main__":
    main()
