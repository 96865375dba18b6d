"""Rules by which a setting that nothing reads is known to change no result. New ones appear every month."""

import re

_RELEASE = re.compile(r"v?\d+(\.\d+)+\S*")
_ORIGIN = re.compile(
    r"(.*_)?(name_or_path|url|repo(sitory)?(_id)?|commit(_hash|_id)?|sha(256)?|revision|licen[cs]e|authors?"
    r"|timestamp|producer|provider|provenance|description|comment)"
    r"|(base|source|original|parent)_(model|checkpoint)(_name|_id|_path)?|model_(name|id|path)|source"
    r"|(created|converted|exported|quantized|trained|finetuned|generated)_(by|at|on|from|with)|unsloth_.*"
)

# Each line has names that mean the same.
_SYNONYMS = [
    "hidden_size n_embd n_embed d_model dim embed_dim model_dim embedding_size hidden_dim",
    "num_hidden_layers n_layer n_layers num_layers num_blocks",
    "num_attention_heads n_head n_heads num_heads",
    "num_key_value_heads n_kv_heads num_kv_heads n_head_kv num_query_groups",
    "head_dim head_size kv_channels attention_head_dim",
    "intermediate_size ffn_dim ffn_hidden_size n_inner d_ff",
    "max_position_embeddings n_positions n_ctx seq_length max_seq_len max_seq_length model_max_length",
    "vocab_size n_vocab padded_vocab_size",
    "rms_norm_eps norm_eps norm_epsilon layer_norm_eps layer_norm_epsilon layernorm_epsilon",
    "rope_theta rope_base rotary_base rotary_emb_base",
    "hidden_act hidden_activation activation_function activation",
    "tie_word_embeddings tie_embeddings tied_embeddings",
    "sliding_window sliding_window_size window_size",
    "num_local_experts num_experts n_routed_experts n_experts moe_num_experts",
    "num_experts_per_tok num_experts_per_token experts_per_token top_k_experts moe_top_k moe_topk",
]
_MEANINGS = {name: line.split() for line in _SYNONYMS for name in line.split()}

# Every model does these, and no tensor would show that one does not.
_ALWAYS_DONE = re.compile(
    r"rope|rotary|pos(ition)?(al|s)?(_|$)|causal|mask|softmax|scal(e|ing)|(?<!parallel_)residual|activation|glu"
    r"|gat(e|ing)|(^|_)(use|pre|rms|final|input)_(rms_?|layer_?)?norm|norm_topk|weights_norm|normaliz"
)
_NEGATED = re.compile(r"(^|_)(no|not|non|disabled?|skip|without|ignore)(_|$)")
_COUNT = re.compile(r"^(num|n)_|_(count|layers|experts|heads|rank|size|dim|dropout|pdrop|softcapping)$")


def _words(name: str) -> str:
    return name.lower().replace(".", "_").strip("_")


def says_origin(name: str, value: object) -> bool:
    """Whether it only says where a file came from. A version does if it is a program's, such as "4.1.2"."""
    is_release = name.endswith("version") and isinstance(value, str) and bool(_RELEASE.fullmatch(value))
    return is_release or bool(_ORIGIN.fullmatch(_words(name)))


def synonyms(name: str) -> list[str]:
    """The names under which a setting may be repeated, its own among them."""
    return _MEANINGS.get(name, [name])


def switches_off(name: str, value: object) -> bool:
    """Whether it says that the model lacks something, which the decoder then has no need of."""
    words = _words(name)
    is_zero_count = value == 0 and bool(_COUNT.search(words))
    is_off = value is False or is_zero_count or value in ([], {}, "", "none", "off", "disabled")
    return is_off and not _ALWAYS_DONE.search(words) and not _NEGATED.search(words)
