"""What drafts gain and what they cost, in decode's tokens/s. Every figure is a median over turns.

`race` has a drafter, and with --llama also llama.cpp's `llama-speculative-simple`, built for this CPU.
`defaults` has none, and then one that is always wrong.
"""

import argparse
import re
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import ml_dtypes  # noqa: F401  (it teaches NumPy bfloat16)
from safetensors.numpy import load_file, save_file

import intelgemm as ig
from intelgemm._bench.drafts import QUESTIONS, TEMPERATURES, TOKENS, answer, decode_speed
from intelgemm._models.opening import open_checkpoint
from intelgemm._text.options import Options

ALL_QUESTIONS = [question for questions in QUESTIONS.values() for question in questions]
TO_COPY = Path(__file__).parents[1] / "intelgemm/_engine/pacing.py"
COPYING = f"Repeat this code exactly, with no change:\n\n```python\n{TO_COPY.read_text()}```"


def ours(llm, draft, question, temperature, seed=0, tokens=TOKENS):
    options = Options(max_tokens=tokens, temperature=temperature, seed=seed, draft=draft)
    return answer(llm._service, question, options)


def our_speed(llm, draft, *arguments, **options):
    return decode_speed(ours(llm, draft, *arguments, **options))


def their_speed(line, llm, question, temperature):
    """Its own figure, which leaves out the drafter's reading of the prompt. Ours counts that."""
    prompter = llm._service.prompter
    tokens = prompter.prepare([{"role": "user", "content": question}], Options()).request.prompt
    prompt = b"".join(map(prompter.tokenizer.bytes_of, tokens)).decode()
    flags = ["-t", len(llm.decoder.team.cpus), "-c", 1024, "-n", TOKENS, "-p", prompt, "--seed", 0]
    flags += ["--temp", temperature, "--top-k", 0, "--top-p", 1, "--min-p", 0]
    done = subprocess.run([*line, *map(str, flags)], capture_output=True, text=True, check=True)
    return float(re.search(r"decoded .* speed: +([\d.]+)", done.stderr)[1])


def race(args):
    llm = ig.LLM(args.model, drafter=args.drafter, bits=args.bits)
    engines = {"no drafts": partial(our_speed, llm, 0), "the drafter": partial(our_speed, llm, None)}
    if args.llama:
        program, gguf, drafter = args.llama
        line = [program, "-m", gguf, "--spec-type"]
        engines["llama.cpp, no drafter"] = partial(their_speed, [*line, "ngram-mod"], llm)
        engines["llama.cpp, the drafter"] = partial(their_speed, [*line, "draft-simple", "-md", drafter], llm)
    for temperature in TEMPERATURES:
        turns = [{name: run(each, temperature) for name, run in engines.items()} for each in ALL_QUESTIONS]
        for name in engines:
            speed = median(turn[name] for turn in turns)
            leads = [turn["the drafter"] / turn[name] for turn in turns]
            lead = f"{median(leads):.2f}, from {min(leads):.2f} to {max(leads):.2f}"
            print(
                f"At {temperature}, {name}: {speed:.1f} tokens/s. With the drafter we lead by {lead}",
                flush=True,
            )


def eight_users(llm, draft, turn, tokens):
    with ThreadPoolExecutor(8) as pool:
        usages = list(pool.map(lambda each: ours(llm, draft, each, 0.7, turn, tokens), ALL_QUESTIONS[:8]))
    return sum(each.answer_tokens - 1 for each in usages) / sum(each.answer_seconds for each in usages)


def print_gain(what, turns, speed):
    """`speed` takes the option `draft` and the turn. The two take the first place in turn."""
    gains = []
    for turn in range(turns):
        speeds = {draft: speed(draft, turn) for draft in ((0, None) if turn % 2 else (None, 0))}
        gains.append(speeds[None] / speeds[0])
    print(f"{what}: {median(gains):.3f} times as fast, from {min(gains):.2f} to {max(gains):.2f}", flush=True)


def always_wrong(source, folder):
    """A copy whose last norm has the other sign, so that it guesses its least likely token."""
    place = open_checkpoint(source).place
    for name in ("config.json", "tokenizer.json"):
        shutil.copy(place.fetch(name), folder)
    tensors = load_file(place.fetch("model.safetensors"))
    tensors["model.norm.weight"] = -tensors["model.norm.weight"]
    save_file(tensors, f"{folder}/model.safetensors")
    return folder


def print_costs(llm, drafter, turns):
    chat = QUESTIONS["chat"]
    print_gain(
        f"Chat, {drafter}",
        turns,
        lambda draft, turn: our_speed(llm, draft, chat[turn % len(chat)], 0.7, turn),
    )
    print_gain(
        f"Eight users, {drafter}", turns, lambda draft, turn: eight_users(llm, draft, turn, TOKENS // 4)
    )


def defaults(args):
    llm = ig.LLM(args.model, bits=args.bits)
    print_gain("Copying", 3, lambda draft, turn: our_speed(llm, draft, COPYING, 0, tokens=256))
    print_costs(llm, "no drafter", args.turns)
    with tempfile.TemporaryDirectory() as folder:
        llm = ig.LLM(args.model, drafter=always_wrong(args.drafter, folder), bits=args.bits)
    print_costs(llm, "a wrong drafter", args.turns)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("race", "defaults"))
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--drafter", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--bits", type=int, help="of our model")
    parser.add_argument("--turns", type=int, default=9, help="for `defaults`")
    parser.add_argument("--llama", nargs=3, metavar=("PROGRAM", "GGUF", "DRAFTER_GGUF"))
    args = parser.parse_args()
    {"race": race, "defaults": defaults}[args.what](args)


if __name__ == "__main__":
    main()
