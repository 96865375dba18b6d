"""The matrices of a model's decoder layers, as one tensor-parallel rank holds them."""

import re
from dataclasses import dataclass
from typing import Any

from intelgemm._base import checks

_UNGATED = (
    *("gpt2", "gptj", "gpt_neo", "gpt_neox", "gpt_bigcode"),
    *("opt", "bloom", "falcon", "phi", "starcoder2"),
)
# What transformers assumes where a nested config leaves these out.
_DEFAULTS = {
    "gemma3_text": {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256},
    "deepseek_v3": {"first_k_dense_replace": 3, "n_shared_experts": 1},
}
# A setting like these says something about the matrices, so one that is not read means that ours are wrong.
_STRUCTURE = re.compile(
    r"(^|_)(moe|experts?|mamba|ssm|linear|hybrid|conv|lora|heads?|kv|ffn|intermediate)(_|$)"
)
_NO_MATRIX = re.compile(r".*(loss|coef|dropout|bias|norm|eps|_act|activation|scal|jitter|cache|impl).*")
_MAX_SIZE = 1 << 17


@dataclass(frozen=True)
class Projection:
    """Matrices that take the same input."""

    name: str
    layers: int
    ic: int
    ocs: tuple[int, ...]


@dataclass(frozen=True)
class FeedForward:
    """A gated MLP, or with `experts` a mixture of them."""

    name: str
    layers: int
    hidden: int
    width: int
    experts: int = 0
    top_k: int = 0
    shared_width: int = 0


Block = Projection | FeedForward


class _Rank:
    def __init__(self, config: dict[str, Any], tp: int) -> None:
        self._config, self._tp = config, checks.integer("tp", tp, 1, 4096)
        self._unread = set(config)

    def require_all_read(self) -> None:
        kinds = self._config.get("layer_types")
        unknown = (
            sorted(
                {
                    f"layers of {kind}"
                    for kind in kinds
                    if not re.fullmatch("(full|sliding|chunked)_attention", str(kind))
                }
            )
            if isinstance(kinds, list)
            else []
        )
        unknown += [
            name
            for name in sorted(self._unread)
            if self._config[name] and _STRUCTURE.search(name) and not _NO_MATRIX.fullmatch(name)
        ]
        if unknown:
            raise ValueError(
                f"the matrices of the architecture {self._config.get('model_type')!r:.40} are not "
                f"known: it has {checks.listed(unknown)}. Give them as shapes instead"
            )

    def get(self, *names: str, default: int | None = None) -> int:
        self._unread -= set(names)
        for name in names:
            if value := self._config.get(name):
                try:
                    return checks.integer(f"the config's {name}", value, 1, _MAX_SIZE)
                except TypeError as error:
                    raise ValueError(str(error)) from None
        if default is None:
            raise ValueError(f"the config has no {' or '.join(names)}")
        return default

    @property
    def has_one_key_head(self) -> bool:
        return bool(self._config.get("multi_query") and not self._config.get("new_decoder_architecture"))

    def heads(self, count: int) -> int:
        return -(-count // self._tp)

    def width(self, size: int) -> int:
        return -(-size // (32 * self._tp)) * 32


def _attention(rank: _Rank, layers: int, hidden: int) -> list[Block]:
    all_heads = rank.get("num_attention_heads", "n_head")
    heads = rank.heads(all_heads)
    if not (kv_rank := rank.get("kv_lora_rank", default=0)):
        size = rank.get("head_dim", default=max(hidden // all_heads, 1))
        keys = rank.get("num_key_value_heads", "num_kv_heads", default=all_heads)
        kv = rank.heads(1 if rank.has_one_key_head else keys) * size
        return [
            Projection("q, k, v", layers, hidden, (heads * size, kv, kv)),
            Projection("o", layers, heads * size, (hidden,)),
        ]
    # Latent attention. Every rank holds the whole of the two compressing matrices.
    plain, rotary, value = (rank.get(f"{name}_head_dim") for name in ("qk_nope", "qk_rope", "v"))
    rank.get("head_dim", "qk_head_dim", "num_key_value_heads", default=0)  # they follow from the others
    q_rank, queries = rank.get("q_lora_rank", default=0), heads * (plain + rotary)
    return [
        Projection(
            "q_a, kv_a" if q_rank else "q, kv_a", layers, hidden, (q_rank or queries, kv_rank + rotary)
        ),
        *([Projection("q_b", layers, q_rank, (queries,))] if q_rank else []),
        Projection("kv_b", layers, kv_rank, (heads * (plain + value),)),
        Projection("o", layers, heads * value, (hidden,)),
    ]


def decoder_blocks(config: dict[str, Any], tp: int) -> list[Block]:
    rank = _Rank(config := _DEFAULTS.get(str(config.get("model_type")), {}) | config, tp)
    layers, hidden = rank.get("num_hidden_layers", "n_layer"), rank.get("hidden_size", "n_embd")
    blocks, sparse = _attention(rank, layers, hidden), 0
    if experts := rank.get("n_routed_experts", "num_experts", "num_local_experts", default=0):
        dense_first, every = (
            rank.get("first_k_dense_replace", default=0),
            rank.get("decoder_sparse_step", default=1),
        )
        dense_too = config["mlp_only_layers"] if isinstance(config.get("mlp_only_layers"), list) else []
        sparse = sum(
            (index + 1) % every == 0 and index not in dense_too for index in range(dense_first, layers)
        )
        width, top_k = (
            rank.get("moe_intermediate_size", "intermediate_size"),
            min(rank.get("num_experts_per_tok"), experts),
        )
        shared = rank.get(
            "shared_expert_intermediate_size", default=width * rank.get("n_shared_experts", default=0)
        )
        blocks += [
            FeedForward("experts", sparse, hidden, rank.width(width), experts, top_k, rank.width(shared))
        ]
    if config.get("model_type") in _UNGATED:
        width = rank.width(
            rank.get("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", default=4 * hidden)
        )
        blocks += [Projection("up", layers, hidden, (width,)), Projection("down", layers, width, (hidden,))]
    elif sparse < layers:
        blocks += [FeedForward("mlp", layers - sparse, hidden, rank.width(rank.get("intermediate_size")))]
    rank.get("intermediate_size", "moe_layer_freq", default=0)
    rank.require_all_read()
    return [block for block in blocks if block.layers]


def rank_config(config: dict[str, Any], tp: int) -> dict[str, Any]:
    """The settings of a model that is one rank's part of this one."""
    rank = _Rank(config, tp)
    queries = rank.get("num_attention_heads")
    own = {
        name: rank.width(rank.get(name))
        for name in ("intermediate_size", "moe_intermediate_size")
        if config.get(name)
    }
    if config.get("kv_lora_rank"):
        return (
            config | own | dict.fromkeys(("num_attention_heads", "num_key_value_heads"), rank.heads(queries))
        )
    keys, size = rank.get("num_key_value_heads", default=queries), rank.get("hidden_size") // queries
    own["num_attention_heads"] = rank.heads(queries) + -rank.heads(queries) % rank.heads(keys)
    return (
        config
        | own
        | {"num_key_value_heads": rank.heads(keys), "head_dim": rank.get("head_dim", default=size)}
    )
