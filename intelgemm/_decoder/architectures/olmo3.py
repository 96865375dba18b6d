"""OLMo 3: OLMo 2 with a window in most layers. Only the others scale their RoPE."""

from functools import partial

from intelgemm._decoder.architectures.olmo2 import olmo_layers
from intelgemm._decoder.attention import read_heads, read_window, read_windows
from intelgemm._decoder.model import Model
from intelgemm._decoder.rotary import read_rotary
from intelgemm._decoder.values import Value


def olmo3(model: Model) -> Value:
    windows = read_windows(model, read_window(model.settings), lambda layer: (layer + 1) % 4 != 0)
    read = partial(read_rotary, model, read_heads(model).size, context=2048, base=5e5)
    full, sliding = read(layer_type="full_attention"), read(layer_type="sliding_attention")
    return olmo_layers(model, windows, lambda window: sliding if window else full)
