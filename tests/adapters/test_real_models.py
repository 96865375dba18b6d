"""Real models keep their perplexity, and a large one its memory bounds."""

import models
import pytest
import transformers
from helpers import ROOT, run_python

from intelgemm.torch import from_pretrained

pytestmark = pytest.mark.thorough


@pytest.mark.parametrize(
    ("name", "limits"), [(models.SMOLLM2, {(): 1.01}), (models.GPT2, {("lm_head",): 1.01, (): 1.07})]
)
@pytest.mark.slow
def test_perplexity(name, limits):
    """In a process of its own, since the float model and its logits take over 1 GB."""
    code = f"""
        import runpy, torch, transformers, intelgemm.torch
        perplexity = runpy.run_path({str(ROOT / "bench/model.py")!r})["perplexity"]
        tokenizer = transformers.AutoTokenizer.from_pretrained({name!r})
        model = transformers.AutoModelForCausalLM.from_pretrained({name!r}, dtype=torch.float32)
        floats = perplexity(model, tokenizer)
        for skip in {list(limits)}:
            print(perplexity(intelgemm.torch.quantize(model, skip=skip), tokenizer) / floats)
    """
    for ratio, limit in zip(run_python(code).split(), limits.values(), strict=True):
        assert float(ratio) < limit


def test_two_lines_generate():
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.SMOLLM2)
    answer = from_pretrained(models.SMOLLM2).generate(
        **tokenizer("The capital of France is", return_tensors="pt"), max_new_tokens=2
    )
    assert "Paris" in tokenizer.decode(answer[0])


MEMORY = """
import re, torch, transformers, intelgemm.torch
def megabytes(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) >> 10
def start():
    open("/proc/self/clear_refs", "w").write("5")
    return megabytes("VmRSS")
config = transformers.LlamaConfig(
    vocab_size=16000, hidden_size=2048, intermediate_size=5632, num_hidden_layers=9, num_attention_heads=16
)
"""
LARGEST_MB = 16000 * 2048 * 2 >> 20
MATRICES_MB = (9 * (4 * 2048 + 3 * 5632) + 16000) * 2048 >> 20


def test_a_gigabyte_is_never_held_twice(tmp_path):
    code = f"""
with torch.device("meta"):
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
for value in model.to_empty(device="cpu").parameters():
    value.data.fill_(0.01)
del value
model.save_pretrained({str(tmp_path)!r})
before = start()
intelgemm.torch.quantize(model)
print(megabytes("VmHWM") - before, before - megabytes("VmRSS"))
"""
    peak, freed = map(int, run_python(MEMORY + code).split())
    assert (tmp_path / "model.safetensors").stat().st_size > 1e9
    assert peak < 1.5 * LARGEST_MB
    assert freed > 0.9 * MATRICES_MB

    code = f"""
transformers.LlamaForCausalLM
before = start()
model = intelgemm.torch.from_pretrained({str(tmp_path)!r})
print(megabytes("VmHWM") - before, megabytes("VmRSS") - before)
"""
    peak, final = map(int, run_python(MEMORY + code).split())
    print(
        f"peak {peak} MB, final {final} MB, weights {MATRICES_MB + LARGEST_MB} MB, largest tensor "
        f"{LARGEST_MB} MB"
    )
    assert peak < MATRICES_MB + LARGEST_MB + 2 * LARGEST_MB
