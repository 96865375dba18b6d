"""How the GGUF files of one architecture name their tensors. Each family of models describes its own."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from intelgemm._files.gguf_settings import Translation

_USUAL_MODULES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_USUAL_LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "post_ffw_norm": "post_feedforward_layernorm",
    "ffn_gate_inp": "mlp.gate",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
    "nextn.enorm": "enorm",
    "nextn.hnorm": "hnorm",
    "nextn.eh_proj": "eh_proj",
    "nextn.embed_tokens": "embed_tokens",
    "nextn.shared_head_norm": "shared_head.norm",
    "nextn.shared_head_head": "shared_head.head",
}
_IN_A_LAYER = re.compile(r"blk\.(?P<layer>\d+)\.(?P<name>.+)")
_EXPERT = re.compile(r"ffn_(?P<part>gate|up|down)_exps\.(?P<index>\d+)")


@dataclass(frozen=True, kw_only=True)
class GgufLayout:
    """What one architecture's files have beside Llama's names and settings."""

    architecture: str  # as `general.architecture` gives it
    model_type: str
    # transformers' names for the file's modules, outside the layers and in each. A key may also be a whole
    # tensor's name, if its last part differs too.
    modules: Mapping[str, str] = field(default_factory=dict)
    layer_modules: Mapping[str, str] = field(default_factory=dict)
    experts: str = "mlp.experts"  # a layer's list of them
    translate: Callable[[Translation], None] | None = None  # its own settings
    has_usual_rope_keys: bool = True  # otherwise `translate` reads the `rope.scaling` keys
    tensors_in_settings: tuple[str, ...] = ()  # which `translate` reads
    interleaves_heads: bool = False  # llama.cpp's converter pairs the halves of each head of q and k
    keeps_qkv_joined: bool = False  # otherwise a joined matrix is seen as three
    norms_plus_one: str | None = None  # a pattern for the norms to whose weights the converter adds one
    is_convertible: bool = False  # transformers reads the translated tensors and settings as they are

    def module_name(self, name: str) -> str:
        """transformers' name for one of the file's modules. One that is not known keeps its name."""
        found = _IN_A_LAYER.fullmatch(name)
        if not found:
            return self.modules.get(name) or _USUAL_MODULES.get(name, name)
        layer = f"model.layers.{found['layer']}"
        expert = _EXPERT.fullmatch(found["name"])
        if expert:
            return f"{layer}.{self.experts}.{expert['index']}.{expert['part']}_proj"
        inner = self.layer_modules.get(found["name"]) or _USUAL_LAYER_MODULES.get(found["name"])
        return f"{layer}.{inner}" if inner else name

    def tensor_name(self, name: str) -> str:
        renamed = self.module_name(name)
        if renamed != name:
            return renamed
        module, dot, part = name.rpartition(".")
        return f"{self.module_name(module)}{dot}{part}"
