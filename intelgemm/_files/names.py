"""The names that checkpoints use. They hold no classes, so only its name says what a module is."""

import re

# The gate, up and down matrices of an MLP: as most models call them, and as Mixtral's experts do.
MLP_PARTS = ("gate_proj", "up_proj", "down_proj")
MIXTRAL_PARTS = ("w1", "w3", "w2")
# The values in `layer_types`.
FULL = "full_attention"
SLIDING = "sliding_attention"
RECURRENT = "linear_attention"

# A prediction layer's own rounding of the model's head. Only a prepared model stores it.
PREDICTION_HEAD = "mtp.lm_head"

TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"

_EMBEDDING = re.compile(r"(^|\.)(wte|wpe|shared|\w*embed\w*|\w*embd|\w*_emb|relative_attention_bias)$")
_TOKEN_EMBEDDINGS = {"embed_tokens", "wte", "embeddings", "word_embeddings", "tok_embeddings", "embed_in"}
_TOKEN_EMBEDDINGS |= {"token_embd", "shared"}
_NOT_A_MATRIX = re.compile(r"(^|\.)(\w*norm\w*|ln|ln_\w+|\w*conv\w*)$", re.IGNORECASE)
_HEAD_OR_ROUTER = re.compile(
    r"(^|\.)(lm_head|embed_out|(shared_expert_)?gate|router(\.layer|\.proj)?|score|classifier)$"
)
_BESIDE_THE_TEXT_MODEL = re.compile(
    r"(model\.)?"
    r"(vision_(tower|embedder)|visual|audio_tower|(multi_modal|mm)_projector|embed_(vision|audio)|mtp)\."
)


def is_embedding(module: str) -> bool:
    return bool(_EMBEDDING.search(module)) and not module.endswith("embed_out")


def is_token_embedding(module: str) -> bool:
    return module.rpartition(".")[2] in _TOKEN_EMBEDDINGS


def may_be_matrix(module: str) -> bool:
    """A guess from the name, for a tensor whose shard is not at hand."""
    return not _NOT_A_MATRIX.search(module)


def is_head(module: str) -> bool:
    return module.rpartition(".")[2] in ("lm_head", "embed_out")


def is_head_or_router(module: str) -> bool:
    return bool(_HEAD_OR_ROUTER.search(module))


def is_beside_the_text_model(tensor: str) -> bool:
    """Whether it belongs to an encoder of images or sound, or to a layer that guesses further ahead."""
    return bool(_BESIDE_THE_TEXT_MODEL.match(tensor))


def is_routed_expert(module: str) -> bool:
    return bool(re.search(r"\.experts\.\d+\.", module))
