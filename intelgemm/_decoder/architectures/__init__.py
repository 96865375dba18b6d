"""A file for each architecture. The defaults are transformers', for settings that a checkpoint leaves out."""

from intelgemm._decoder.architectures.deepseek_v3 import deepseek_v3
from intelgemm._decoder.architectures.gemma3 import gemma3_text
from intelgemm._decoder.architectures.llama import llama
from intelgemm._decoder.architectures.mistral import mistral
from intelgemm._decoder.architectures.mixtral import mixtral
from intelgemm._decoder.architectures.olmo2 import olmo2
from intelgemm._decoder.architectures.qwen2 import qwen2
from intelgemm._decoder.architectures.qwen3 import qwen3
from intelgemm._decoder.architectures.qwen3_moe import qwen3_moe
from intelgemm._decoder.model import Architecture

# By `model_type`.
ARCHITECTURES: dict[str, Architecture] = {
    "llama": llama,
    "mistral": mistral,
    "ministral": mistral,  # transformers' name for it when it has layer_types
    "qwen2": qwen2,
    "qwen3": qwen3,
    "mixtral": mixtral,
    "qwen3_moe": qwen3_moe,
    "deepseek_v3": deepseek_v3,
    "gemma3_text": gemma3_text,
    "olmo2": olmo2,
}
