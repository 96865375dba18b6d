"""Exact int8 GEMV and GEMM for LLM decode on Xeon, at memory bandwidth."""

from importlib.util import find_spec as _find_spec
from pathlib import Path as _Path

if _find_spec("intelgemm._core") is None:
    # Python was started in a checkout, which hides the installed package and its extension.
    from pkgutil import extend_path as _extend_path

    __path__ = _extend_path(__path__, __name__)
    if _find_spec("intelgemm._core") is None:
        raise ImportError("intelgemm's extension is not built: run `pip install -e .` in the checkout")

from intelgemm import _pickles  # noqa: F401
from intelgemm._engine.decoder import Decoder
from intelgemm._layers.fused import GatedMLP, MoE, MultiLinear
from intelgemm._layers.linear import Linear
from intelgemm._layers.quantize import quantize_rows
from intelgemm._layers.team import Team
from intelgemm._machine.cpu import isas
from intelgemm._models.opening import load
from intelgemm._planning.plan import Plan
from intelgemm._planning.plans import plan
from intelgemm._text.llm import LLM

__version__ = "0.1.0"
__all__ = ["LLM", "Decoder", "GatedMLP", "Linear", "MoE", "MultiLinear", "Plan", "Team"]
__all__ += ["get_include", "isas", "load", "plan", "quantize_rows"]


def get_include() -> str:
    """The folder of intelgemm.h, for a C or C++ compiler's -I."""
    return str(_Path(__file__).parent / "include")
