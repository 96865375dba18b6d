"""Perplexity and greedy decode speed of a model, in int8 against torch's own ways: model.py [MODEL]"""

import argparse
import copy
import warnings
from pydoc_data.topics import topics
from statistics import median
from time import perf_counter

import torch
import transformers

from intelgemm._machine.cpu import this_cpu
from intelgemm.torch import quantize

# Python's reference manual: prose that comes with the interpreter.
TEXT = topics["execmodel"] + topics["objects"] + topics["exceptions"] + topics["naming"] + topics["import"]
WINDOW = 1024
TOKENS = 2048
ROUNDS = 5


@torch.no_grad()
def perplexity(model, tokenizer):
    windows = tokenizer(TEXT, return_tensors="pt", verbose=False).input_ids[0, :TOKENS].reshape(-1, 1, WINDOW)
    return float(torch.stack([model(ids, labels=ids).loss.float() for ids in windows]).mean().exp())


def tokens_per_second(model, prompt, count=32):
    start = perf_counter()
    model.generate(prompt, max_new_tokens=count, min_new_tokens=count, do_sample=False, pad_token_id=0)
    return count / (perf_counter() - start)


def variants(floats):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch deprecates it, and has nothing else for the CPU in its place
        dynamic = torch.ao.quantization.quantize_dynamic(floats, {torch.nn.Linear}, torch.qint8)
    return {
        "float32": floats,
        "bfloat16": copy.deepcopy(floats).bfloat16(),
        "torch dynamic int8": dynamic,
        "intelgemm": quantize(copy.deepcopy(floats)),
        "intelgemm, float head": quantize(copy.deepcopy(floats), skip=["lm_head"]),
        "intelgemm, plain int8": quantize(copy.deepcopy(floats), activations="int8"),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    about = "bfloat16's perplexity takes minutes on some CPUs"
    parser.add_argument("--speed-only", action="store_true", help=about)
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    floats = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    models = variants(floats.eval())
    prompt = tokenizer("The best way to learn a language is", return_tensors="pt").input_ids

    def one_round():
        """The models take turns, since a shared host drifts."""
        return {name: tokens_per_second(model, prompt) for name, model in models.items()}

    one_round()  # warms up
    rounds = [one_round() for _ in range(ROUNDS)]
    print(f"{args.model} on {this_cpu()}, {torch.get_num_threads()} threads")
    print(f"{'':24}{'tokens/s':>9}{'intelgemm is':>14}{'perplexity':>12}")
    for name, model in models.items():
        speed = median(speeds[name] for speeds in rounds)
        lead = median(speeds["intelgemm"] / speeds[name] for speeds in rounds)
        quality = "" if args.speed_only else f"{perplexity(model, tokenizer):.3f}"
        print(f"{name:24}{speed:9.1f}{lead:13.2f}x{quality:>12}", flush=True)


if __name__ == "__main__":
    main()
