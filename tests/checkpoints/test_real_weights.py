"""A real model's matrices, as they are stored."""

import numpy as np
from huggingface_hub import hf_hub_download
from reference import BF16, F32, random_rows, relative_error
from safetensors.numpy import load_file

import intelgemm as ig


def test_smollm2_projections_are_within_3_percent():
    tensors = load_file(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors"))
    errors = []
    for weight in (tensor for name, tensor in tensors.items() if name.endswith("_proj.weight")):
        assert weight.dtype == BF16
        x = random_rows(4, weight.shape[1])
        errors.append(relative_error(ig.Linear(weight)(x), x.astype(F32) @ weight.astype(F32).T))
    print(f"{len(errors)} matrices, worst {np.max(errors):.4f}")
    assert len(errors) == 210
    assert np.max(errors) < 0.03
