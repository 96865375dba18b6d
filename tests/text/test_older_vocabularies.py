"""Folders with no tokenizer.json give the tokens that their own libraries do."""

import base64
import io
import json
from pydoc_data.topics import topics

import networks
import pytest
import sentencepiece
import tokenizers
import transformers
from transformers.integrations.mistral.tokenizer import MistralConverter

from intelgemm._models.generation import token_rules
from intelgemm._models.opening import open_checkpoint
from intelgemm._text.tokenizer import _BYTE_OF, Tokenizer

LINES = topics["execmodel"].splitlines()
TEXT = "A name's 1234 bindings,\n  in Köln 你好"


def ours(folder, **config):
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return Tokenizer(open_checkpoint(networks.write(folder)))


@pytest.fixture(scope="module")
def pairs():
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(LINES, 500, show_progress=False)
    return trained


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "Qwen2Tokenizer"])
def test_a_vocabulary_and_merges(tmp_path, pairs, kind):
    pairs.save_model(str(tmp_path))
    (tmp_path / "added_tokens.json").write_text('{"<|endoftext|>": 500}')
    got = ours(tmp_path, tokenizer_class=kind, eos_token="<|endoftext|>")
    text = TEXT + "<|endoftext|>"
    assert got.encode(text) == getattr(transformers, kind).from_pretrained(tmp_path).encode(text)
    assert got.markers == {500: "<|endoftext|>"}


def test_a_stop_that_only_the_older_vocabulary_has(tmp_path, pairs):
    pairs.save_model(str(tmp_path))
    ours(tmp_path, eos_token="$")
    assert pairs.token_to_id("$") in token_rules(open_checkpoint(tmp_path), 1000).stops


def test_a_decoder_loads_without_a_readable_vocabulary(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(b"\xff" * 20)
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    net = networks.load(networks.write(tmp_path))
    assert net([1], net.new_cache()).shape == (networks.CONFIG["vocab_size"],)
    with pytest.raises(ValueError, match=r"eos_token, which ends an answer, is not known.*lacks tokenizer"):
        net.generate([1])


def test_a_class_that_is_not_known_is_named(tmp_path, pairs):
    pairs.save_model(str(tmp_path))
    with pytest.raises(ValueError, match="CodeGenTokenizer"):
        ours(tmp_path, tokenizer_class="CodeGenTokenizer")


def test_tiktokens_ranks(tmp_path, pairs):
    spelled = {rank: b"".join(map(_BYTE_OF.get, token)) for token, rank in pairs.get_vocab().items()}
    lines = (f"{base64.b64encode(data).decode()} {rank}\n" for rank, data in sorted(spelled.items()))
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    text = "names are bound in enclosing scopes"
    assert ours(tmp_path, tokenizer_class="TikTokenTokenizer").encode(text) == pairs.encode(text).ids


def test_mistrals_tekken_json(tmp_path, pairs):
    spelled = {rank: b"".join(map(_BYTE_OF.get, token)) for token, rank in pairs.get_vocab().items()}
    special = ["<unk>", "<s>", "</s>", "[INST]"]
    contents = {
        "config": {"pattern": r" ?\p{L}+|\s+|.", "default_vocab_size": 450, "default_num_special_tokens": 9},
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(spelled[rank]).decode()} for rank in range(500)
        ],
        "special_tokens": [{"rank": rank, "token_str": text} for rank, text in enumerate(special)],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(contents))
    checkpoint = open_checkpoint(networks.write(tmp_path))
    text = f"[INST]{TEXT} {LINES[5]}"
    theirs = MistralConverter(tmp_path / "tekken.json").converted()
    assert Tokenizer(checkpoint).encode(text) == [1, *theirs.encode(text).ids]
    assert 2 in token_rules(checkpoint, 450).stops


def test_a_sentencepiece_model(tmp_path):
    options = {"model_type": "bpe", "vocab_size": 600, "byte_fallback": True, "minloglevel": 2}
    options |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    stored = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(LINES), model_writer=stored, **options)
    (tmp_path / "tokenizer.model").write_bytes(stored.getvalue())
    theirs = sentencepiece.SentencePieceProcessor(model_proto=stored.getvalue())
    assert ours(tmp_path).encode(TEXT) == theirs.encode(TEXT, add_bos=True)


def test_a_damaged_file_is_a_clear_error(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(b"\xff" * 20)
    with pytest.raises(ValueError, match=r"lacks tokenizer\.json"):
        ours(tmp_path)
