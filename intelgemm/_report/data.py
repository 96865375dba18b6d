"""The report's stored data. It may come from someone else's machine, so all of it is checked."""

import json
import math
from pathlib import Path
from typing import Any

FORMAT, VERSION = "intelgemm-roofline", 1
Report = dict[str, Any]
_MAX_BYTES = 32 << 20
_SIZE = "a positive number"


def _all(kind: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), kind)


_SPEED = _all(_SIZE, "us gbps roofline_gbps fraction") | {"spread": float}
# A pair with None is a value that may be null or missing.
_SCHEMA = {
    **_all(str, "label host date baseline_isa"),
    "machine": {
        **_all(str, "version cpu linux allowed_cpus team_cpus sized_by runtime placement huge_pages tuning"),
        **_all(int, "cores threads l2_bytes llc_bytes clusters_per_socket"),
        "huge_share": float,
        "cpu_quota": (float, None),
        "kernels": {str: str},
        "nodes": [{"node": int, "socket": (int, None), "cpus": str, "has_memory": bool}],
    },
    "team_nodes": [int],
    "peak_gops": _SIZE,
    "results": [
        {
            **_all(str, "shape isa"),
            **_all(_SIZE, "mb ic oc"),
            **_SPEED,
            "cold": bool,
            "kept": (float, None),
            "placement": {str: int},
            "ladder": [{"step": str, **_SPEED}],
            "timeline": {
                "us": _SIZE,
                "spans": [{"thread": int, "activity": str, "start": float, "end": float}],
            },
        }
    ],
    "batches": [_all(_SIZE, "mb ic oc gops")],
    "scaling": {"shape": str, "points": [_all(_SIZE, "threads streaming burst ours")]},
    "projection": {
        **_all(_SIZE, "cores gbps"),
        "assumptions": [str],
        "shapes": [{"shape": str, **_all(_SIZE, "floor_us ours_us baseline_us")}],
    },
}


def _check(value: Any, schema: Any, where: str) -> None:
    if isinstance(schema, tuple):
        return None if value is None else _check(value, schema[0], where)
    if isinstance(schema, dict) and isinstance(value, dict):
        for key, inner in (dict.fromkeys(value, schema[str]) if str in schema else schema).items():
            if key not in value and not isinstance(inner, tuple):
                raise ValueError(f"it lacks {where}{key}")
            _check(value.setdefault(key, None), inner, f"{where}{key}.")
    elif isinstance(schema, list) and isinstance(value, list) and value:
        for index, item in enumerate(value):
            _check(item, schema[0], f"{where}{index}.")
    elif schema in (float, _SIZE):
        if (
            type(value) not in (int, float)
            or abs(value) > 1e15
            or math.isnan(value)
            or (schema == _SIZE and value <= 0)
        ):
            raise ValueError(f"{where[:-1]} cannot be {value!r:.40}")
    elif type(value) is not schema:
        raise ValueError(f"{where[:-1]} cannot be {value!r:.40}")


def read(path: Path) -> Report:
    with path.open("rb") as file:
        text = file.read(_MAX_BYTES)
    try:
        report = json.loads(text)
        if not isinstance(report, dict) or report.get("format") != FORMAT:
            raise ValueError("it is not the data of `intelgemm roofline`")
        if report.get("version") != VERSION:
            raise ValueError(
                f"its version is {report.get('version')!r:.40}, and this intelgemm reads {VERSION}"
            )
        _check(report, _SCHEMA, "")
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from None
    return report
