"""The decoder's mean KL divergence from float32, on four pieces of 512 tokens of Python's manual."""

import argparse
from pydoc_data.topics import topics

import torch
import transformers

import intelgemm as ig

TEXT = " ".join(" ".join(topics[name] for name in ("execmodel", "objects", "types")).split())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--weights", help="what the decoder loads in its place, such as a GGUF file or a prepared model"
    )
    parser.add_argument("--bits", type=int)
    parser.add_argument("--activations", default="int8+")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    floats = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    net = ig.Decoder.load(args.weights or args.model, activations=args.activations, bits=args.bits)
    total = 0.0
    for piece in tokenizer(TEXT, return_tensors="pt", verbose=False).input_ids[0, :2048].reshape(4, 512):
        wanted = floats(piece[None]).logits[0].log_softmax(-1)
        got = torch.from_numpy(net(piece, net.new_cache(), all_logits=True)).log_softmax(-1)
        total += float((wanted.exp() * (wanted - got)).sum(-1).mean()) / 4
    print(f"Mean KL divergence: {total:.5f}")


if __name__ == "__main__":
    main()
