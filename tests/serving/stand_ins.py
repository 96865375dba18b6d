"""Plain torch in the place of vLLM's compiled CPU operators, for a vLLM that is built without them.

It is a plugin of the tests alone. Attention here is slow, and right.
"""

import os
from importlib import import_module
from importlib.util import find_spec

import runner_stand_ins
import torch


def slot_mapping(starts, positions, block_table, slots, block_size):
    count = int(starts[-1])
    requests = torch.repeat_interleave(torch.arange(len(starts) - 1), starts.diff())
    blocks = block_table[requests, positions[:count] // block_size]
    slots[:count] = blocks * block_size + positions[:count] % block_size


def store(key, value, key_cache, value_cache, slots, *others, **options):
    size = key_cache.shape[2]
    slots = slots[: len(key)]
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache[slots // size, :, slots % size] = new[: len(slots)]


def attend(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **options
):
    starts = query_start_loc.tolist()
    for request, length in enumerate(seq_lens.tolist()):
        rows = slice(starts[request], starts[request + 1])
        blocks = block_table[request, : -(-length // key_cache.shape[2])]
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length]
            for cache in (key_cache, value_cache)
        )
        seen = torch.arange(length) <= torch.arange(length - (rows.stop - rows.start), length)[:, None]
        output[rows] = torch.nn.functional.scaled_dot_product_attention(
            query[rows].transpose(0, 1)[None], keys, values, seen, scale=scale, enable_gqa=True
        )[0].transpose(0, 1)


def attend_to_latents(out, queries, cache, scale, block_table, lengths):
    for request, length in enumerate(lengths.tolist()):
        latents = cache[block_table[request]].flatten(0, 1)[:length]
        out[request] = (queries[request] @ latents.T * scale).softmax(-1) @ latents[:, : out.shape[-1]]


def silu_and_mul(out, x):
    gate, up = x.chunk(2, -1)
    out[:] = torch.nn.functional.silu(gate) * up


def topk_softmax(weights, ids, indices, logits, renormalize=False, **options):
    weights[:], ids[:] = logits.float().softmax(-1).topk(ids.shape[1])
    if renormalize:
        weights /= weights.sum(-1, keepdim=True)


def log_our_multiplies(path):
    """Writes a line for each call that reaches our kernels."""
    from intelgemm import _core

    run = _core.Layer.run

    def logged(*arguments):
        run(*arguments)
        with open(path, "a") as log:
            print("multiply", file=log)

    _core.Layer.run = logged


def log_our_packing(path):
    """Writes a line as each layer is packed, with the number of ours whose floats are in memory."""
    from intelgemm.vllm import _loading

    layers = []
    process_once_loaded = _loading.process_once_loaded

    def logged():
        resident = [
            layer for layer in layers if any(each.numel() and not each.is_meta for each in layer.parameters())
        ]
        with open(path, "a") as log:
            print(len(resident), len(layers), file=log)

    _loading.process_once_loaded = lambda layer: layers.append(layer) or process_once_loaded(layer)
    _loading.give_memory_back = logged


def register():
    if "PACKING_LOG" in os.environ:
        log_our_packing(os.environ["PACKING_LOG"])
    path = os.environ.get("MULTIPLIES_LOG")
    if path:
        log_our_multiplies(path)
    if find_spec("vllm._cpu_ops"):
        runner_stand_ins.register()
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.compute_slot_mapping_kernel_impl = slot_mapping
    torch.ops._C.silu_and_mul = silu_and_mul
    for ops in map(import_module, filter(find_spec, ["vllm._custom_ops", "vllm._cpu_ops"])):
        ops.topk_softmax = topk_softmax
        ops.mla_decode_kvcache_cpu = attend_to_latents
        ops.cpu_attn_get_scheduler_metadata = lambda *arguments, **options: torch.empty(0)
        ops.cpu_attn_reshape_and_cache = store
        ops.cpu_attention_with_kv_cache = attend
