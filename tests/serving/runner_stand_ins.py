"""Plain torch in the place of the operators with which vLLM 0.36 keeps its batch, for greedy decoding.

On x86 it wants a Triton for CPUs, which is not on PyPI. So this selects its runner for other CPUs.
"""

from unittest import mock

import torch


def _each(places, starts):
    """A request's place in the runner's tables, and its rows in the batch."""
    bounds = starts.tolist()
    return [(place, slice(bounds[at], bounds[at + 1])) for at, place in enumerate(places.tolist())]


def gather_block_table(tables, out, places, counts, rows):
    for row, place in enumerate(places.tolist()):
        out[row, : counts[place]] = tables[place, : counts[place]]


def compute_slot_mapping(tables, slots, places, starts, positions, size, is_enabled, padding):
    slots.fill_(padding)
    for place, rows in _each(places, starts):
        slots[rows] = tables[place, positions[rows] // size] * size + positions[rows] % size


def prepare_prefill_inputs(inputs, following, places, starts, tokens, prompt_lengths, done):
    for place, rows in _each(places, starts):
        if done[place] < prompt_lengths[place]:
            inputs[rows] = tokens[place, done[place] :][: rows.stop - rows.start]


def prepare_pos_seq_lens(places, starts, done, positions, lengths):
    lengths.zero_()
    for at, (place, rows) in enumerate(_each(places, starts)):
        lengths[at] = done[place] + rows.stop - rows.start
        positions[rows] = torch.arange(done[place], lengths[at])


def combine_sampled_and_draft_tokens(inputs, places, latest, starts, lengths, prompt_lengths, *drafts):
    for at, (place, rows) in enumerate(_each(places, starts)):
        if lengths[at] > prompt_lengths[place]:
            inputs[rows.stop - 1] = latest[place].item()
    return starts[1 : len(places) + 1].long() - 1


def post_update(places, done, latest, counts, sampled, sampled_counts, rejected, starts, tokens, totals):
    """A pipeline's earlier rank learns its tokens later: with no rows, and -1 for a request that left."""
    if starts is None:
        starts = torch.zeros(len(places) + 1, dtype=torch.int32)
    for at, (place, rows) in enumerate(_each(places, starts)):
        if place < 0:
            continue
        done[place] += rows.stop - rows.start
        if sampled_counts[at]:
            latest[place] = tokens[place, totals[place]] = sampled[at, 0]
            totals[place] += 1


def post_update_num_computed_tokens(places, done, starts):
    for place, rows in _each(places, starts):
        done[place] += rows.stop - rows.start


def gumbel_sample(logits, *others):
    return logits.argmax(-1)


def register():
    from vllm import _cpu_ops
    from vllm.platforms.cpu import CpuPlatform

    for name, function in globals().items():
        if hasattr(_cpu_ops, f"{name}_cpu"):
            setattr(_cpu_ops, f"{name}_cpu", function)
    check = mock.patch("vllm.triton_utils.HAS_TRITON", True)(CpuPlatform.check_and_update_config)
    CpuPlatform.check_and_update_config = staticmethod(check)
    CpuPlatform.uses_standalone_cpu_model_runner = staticmethod(lambda: True)
