"""Runs torch and transformers models on int8 layers."""

from intelgemm._base.checks import importing as _importing

with _importing("torch", "intelgemm.torch"):
    import torch as _torch  # noqa: F401

from intelgemm.torch._decoding import use_decoder
from intelgemm.torch._parallel import ColumnParallelLinear, RowParallelLinear, rank_team
from intelgemm.torch._pretrained import from_pretrained
from intelgemm.torch._quantize import quantize

__all__ = ["from_pretrained", "quantize", "use_decoder"]
__all__ += ["ColumnParallelLinear", "RowParallelLinear", "rank_team"]
