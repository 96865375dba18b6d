"""Builds a transformers model around int8 layers, straight from a checkpoint."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch

from intelgemm._base import checks
from intelgemm._files.hub import HubOptions
from intelgemm._files.prepared import Prepared
from intelgemm._files.shards import Shards
from intelgemm._files.sources import Source
from intelgemm._files.stacks import MXFP4_SUFFIX
from intelgemm._layers.options import LayerOptions
from intelgemm._layers.team import Team
from intelgemm._machine.cpu import this_cpu_flags
from intelgemm._models.opening import open_checkpoint
from intelgemm.torch._filling import NUMPY_DTYPES, Filler
from intelgemm.torch._quantize import convert, find_targets, torch_team
from intelgemm.torch._skeleton import empty_model

_HUB_OPTIONS = "token", "cache_dir", "local_files_only", "force_download"
_MODEL_OPTIONS = "attn_implementation", "experts_implementation"
# We never run a checkpoint's code, always read safetensors, and never hold the float model.
_OTHER_OPTIONS = "torch_dtype", "device_map", "trust_remote_code", "use_safetensors", "low_cpu_mem_usage"
_FAST_WITH = {torch.bfloat16: {"avx512_bf16", "amx_bf16", "bf16"}, torch.float16: {"avx512_fp16", "asimdhp"}}


def _warn_if_slow(dtype: torch.dtype) -> None:
    if dtype != torch.float32 and not _FAST_WITH[dtype] & this_cpu_flags():
        problem = f"this CPU has no instructions for {dtype}, so attention and norms are slow in it"
        warnings.warn(f"{problem}; pass dtype=torch.float32", RuntimeWarning, stacklevel=3)


def _checked_dtype(dtype: object) -> torch.dtype | None:
    if isinstance(dtype, str):  # as transformers takes it
        dtype = None if dtype == "auto" else getattr(torch, dtype, dtype)
    if dtype is None or (isinstance(dtype, torch.dtype) and dtype in NUMPY_DTYPES):
        return dtype
    raise TypeError(f"dtype must be torch.float32, torch.bfloat16 or torch.float16, got {dtype!r}")


def _check_usual_options(usual: dict[str, Any]) -> None:
    unknown = set(usual) - {*_HUB_OPTIONS, *_MODEL_OPTIONS, *_OTHER_OPTIONS, "gguf_file"}
    if unknown:
        raise TypeError(f"from_pretrained does not take {checks.listed(sorted(unknown))}")
    if str(usual.get("device_map")) not in ("None", "cpu", "auto", str({"": "cpu"})):
        raise ValueError(f"the model stays on the CPU, so device_map cannot be {usual['device_map']!r}")


def _opened(source: Source, revision: str | None, usual: dict[str, Any]) -> Shards:
    hub_options = HubOptions(**{name: usual[name] for name in _HUB_OPTIONS if name in usual})
    checkpoint = (
        None if usual.get("gguf_file") else open_checkpoint(source, revision, hub_options=hub_options)
    )
    if isinstance(checkpoint, Prepared):
        raise ValueError(
            f"{source} is a prepared model, which ig.Decoder and ig.LLM read; give its source here"
        )
    if not isinstance(checkpoint, Shards):
        raise ValueError(f"{source} is GGUF, and we read safetensors here: run `intelgemm convert` first")
    if any(name.endswith(f"_proj{MXFP4_SUFFIX}") for name in checkpoint.stored_names()):
        raise ValueError(f"{source} has gpt-oss's experts in MXFP4, which only ig.Decoder and ig.LLM read")
    checkpoint.check_settings()
    return checkpoint


def from_pretrained(
    source: Source,
    *,
    skip: str | Iterable[str] = (),
    team: Team | None = None,
    activations: str = "int8x2",
    dtype: torch.dtype | str | None = None,
    bits: int | None = None,
    group_size: int | None = None,
    revision: str | None = None,
    **usual: Any,
) -> Any:
    """A transformers model that can `generate`, from a safetensors checkpoint that `load` reads.

    The float model is never held. `dtype` is that of what stays float, by default the config's. The
    other options are those of `quantize`, and the usual ones of transformers' `from_pretrained`.
    """
    options = LayerOptions.of(torch_team(team), activations, bits, group_size)
    _check_usual_options(usual)
    dtype = _checked_dtype(usual.get("torch_dtype") if dtype is None else dtype)
    checkpoint = _opened(source, revision, usual)
    model = empty_model(checkpoint, dtype, **{name: usual[name] for name in _MODEL_OPTIONS if name in usual})
    _warn_if_slow(model.dtype)
    targets = find_targets(model, skip)
    filler = Filler(checkpoint, model, options)
    filler.fill_floats(targets)
    convert(model, targets, filler.pack)
    filler.require_all_used()
    return model
