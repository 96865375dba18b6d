"""`intelgemm score`, against torch's arithmetic on the decoder's logits."""

import json

import networks
import pytest
import tokenizers
import torch
from helpers import command
from networks import CONFIG, all_logits

WORDS = ["<s>", "naïve", "\n", *(f"w{index}" for index in range(3, CONFIG["vocab_size"]))]
TOKENS = [1, 2, *(token or 5 for token in networks.tokens(397))]
TEXT = " ".join(WORDS[token] for token in TOKENS)


def write(folder, config=CONFIG, words=WORDS):
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w3"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.CharDelimiterSplit(" ")
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(networks.write(folder, config) / "tokenizer.json"))
    return folder


@pytest.fixture
def model(tmp_path):
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    return write(tmp_path / "model")


def score(model, *arguments):
    done = command("score", model, model.parent / "text", "--json", *arguments)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_figures(model):
    pieces = [[0, *TOKENS[start : start + 299]] for start in (0, 299)]
    ours, theirs = (
        torch.cat([torch.from_numpy(all_logits(net, piece)[:-1]) for piece in pieces]).double().log_softmax(1)
        for net in (networks.load(model, bits=4), networks.load(model, activations="int8x2"))
    )
    functional, following = torch.nn.functional, torch.tensor(TOKENS)
    assert score(model, "--bits", 4, "--against", model, "--context", 300) == pytest.approx(
        {
            "tokens": 399,
            "context": 300,
            "tokens_left_out": 0,
            "perplexity": functional.nll_loss(ours, following).exp().item(),
            "reference_perplexity": functional.nll_loss(theirs, following).exp().item(),
            "kl_divergence": functional.kl_div(ours, theirs, reduction="batchmean", log_target=True).item(),
            "same_top_token": (ours.argmax(1) == theirs.argmax(1)).double().mean().item(),
        }
    )


def test_a_model_does_not_differ_from_itself(model):
    said = command(
        "score", model, model.parent / "text", "--activations=int8x2", "--against", model, "--max-tokens=50"
    )
    assert [line.split()[-1] for line in said.stdout.splitlines()[3:5]] == ["0.000000", "100.0%"]
    assert "350 more tokens" in said.stdout


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.thorough
def test_a_text_as_windows_saves_it(model, encoding):
    wanted = score(model)
    (model.parent / "text").write_text(TEXT, encoding=encoding, newline="\r\n")
    assert score(model) == wanted


@pytest.mark.parametrize(
    ("content", "arguments", "words"),
    [
        (b"", [], "at least 2 tokens"),
        (bytes(range(256)), [], "not text"),
        (b"w5 " * 6_000_000, [], "larger than 16 MB"),
        (b"w5", ["--context", 5001], "--context must be from 2 to 5000"),
        (b"w5", ["--max-tokens", 1], "--max-tokens must be from 2"),
    ],
    ids=lambda value: str(value)[:20],
)
@pytest.mark.thorough
def test_a_mistake(model, content, arguments, words):
    (model.parent / "text").write_bytes(content)
    done = command("score", model, model.parent / "text", *arguments)
    assert (done.returncode, done.stdout, words in done.stderr) == (2, "", True)


def test_a_reference_of_another_model(model, tmp_path):
    for other, words in [
        (write(tmp_path / "reversed", words=WORDS[::-1]), "other tokens"),
        (write(tmp_path / "larger", CONFIG | {"vocab_size": 300}), "vocabularies differ: 211 and 300"),
    ]:
        assert words in command("score", model, tmp_path / "text", "--against", other).stderr
