"""The report's stored data. It may come from someone else's machine, so all of it is checked."""

from pathlib import Path
from typing import Annotated, Any, TypeVar

from msgspec import Meta, defstruct, to_builtins

from intelgemm._base import typed_files
from intelgemm._base.files import parse_stored

FORMAT, VERSION = "intelgemm-roofline", 1
Report = dict[str, Any]
_MAX_BYTES = 32 << 20

_Item = TypeVar("_Item")
_Some: Any = Annotated[list[_Item], Meta(min_length=1)]  # type: ignore[valid-type]
_NUMBER: Any = Annotated[float, Meta(ge=-1e15, le=1e15)]
_SIZE = Annotated[float, Meta(gt=0, le=1e15)]
_COUNT = Annotated[int, Meta(gt=0, le=10**15)]


def _record(*fields: tuple[Any, str]) -> Any:
    """Takes each type with the names that have it. A name that ends in ? may be null or missing."""
    named = [(name, kind) for kind, names in fields for name in names.split()]
    listed = [(name[:-1], kind | None, None) if name[-1] == "?" else (name, kind) for name, kind in named]
    return defstruct("record", listed, kw_only=True)


_SPEED = (_SIZE, "us gbps roofline_gbps fraction"), (_NUMBER, "spread overall?")
_MACHINE = _record(
    (str, "version cpu linux allowed_cpus team_cpus sized_by runtime placement huge_pages tuning"),
    (int, "cores threads l2_bytes llc_bytes clusters_per_socket"),
    (_NUMBER, "huge_share cpu_quota?"),
    (dict[str, str], "kernels"),
    (_Some[_record((int, "node socket?"), (str, "cpus"), (bool, "has_memory"))], "nodes"),
)
_SPAN = _record((int, "thread"), (str, "activity"), (_NUMBER, "start end"))
_LADDER = _Some[_record((str, "step"), *_SPEED)], "ladder"
_TIMELINE = _record((_SIZE, "us"), (_Some[_SPAN], "spans")), "timeline"
_SHAPE = (str, "shape isa"), (_COUNT, "mb ic oc"), (_NUMBER, "kept? bits? group_size?")
_RESULT = _record(*_SHAPE, *_SPEED, (bool, "cold"), (dict[str, int], "placement"), _LADDER, _TIMELINE)
_BATCHES = _Some[_record((_COUNT, "mb ic oc"), (_SIZE, "gops"))], "batches"
_POINT = _record((_COUNT, "threads"), (_SIZE, "streaming burst ours"))
_SCALING = _record((str, "shape"), (_Some[_POINT], "points")), "scaling"
_PROJECTED = _record((str, "shape"), (_SIZE, "floor_us ours_us baseline_us ours_best_us? baseline_best_us?"))
_PROJECTION = _record((_SIZE, "cores gbps"), (_Some[str], "assumptions"), (_Some[_PROJECTED], "shapes"))
_PARTS = _Some[_record((str, "part"), (_NUMBER, "us bytes"))], "parts"
_STAGES = list[_record((str, "part stage"), (_NUMBER, "count threads bytes us waited_us"))], "stages?"  # type: ignore[misc]
_RUN = (str, "model activations"), (int, "context"), (_COUNT, "mb bytes"), (_NUMBER, "threads?")
_TOKEN = _record(*_RUN, *_SPEED, (bool, "cold"), (_SIZE, "tokens_per_second"), _PARTS, _STAGES)
_ORIGIN = (str, "label host? date baseline_isa"), (_MACHINE, "machine"), (_Some[int], "team_nodes")
_MEASURED = (_SIZE, "peak_gops"), (_Some[_RESULT], "results"), _BATCHES, _SCALING, (_TOKEN, "token?")
_REPORT = _record(*_ORIGIN, *_MEASURED, (_PROJECTION, "projection"))


def read(path: Path) -> Report:
    def parse(data: bytes) -> Any:
        return parse_stored(data, _REPORT, FORMAT, VERSION, "the data of `intelgemm roofline`")

    return dict(to_builtins(typed_files.read(path, _MAX_BYTES, parse)))
