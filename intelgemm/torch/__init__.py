"""Runs torch and transformers models on int8 layers."""

from intelgemm._base.checks import extra as _extra

try:
    import torch as _torch  # noqa: F401
except ImportError as _error:
    raise ImportError(f"intelgemm.torch needs {_extra('torch')}: {_error}") from _error

from intelgemm.torch._decoding import use_decoder
from intelgemm.torch._parallel import ColumnParallelLinear, RowParallelLinear, rank_team
from intelgemm.torch._pretrained import from_pretrained
from intelgemm.torch._quantize import quantize

__all__ = ["from_pretrained", "quantize", "use_decoder"]
__all__ += ["ColumnParallelLinear", "RowParallelLinear", "rank_team"]
