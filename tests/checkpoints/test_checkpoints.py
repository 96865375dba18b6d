"""Every format loads and converts, and what cannot be read rightly is refused with the file and the cause."""

import json
import os
import resource
import signal
import subprocess
import sys
import time

import gguf
import models
import numpy as np
import pytest
import torch
import transformers
from helpers import command, heed_ctrl_c, run_python
from reference import F32, assert_same_bits, random_rows, relative_error
from safetensors.numpy import save_file
from safetensors.torch import load_file

import intelgemm as ig
import intelgemm.torch
from intelgemm._files import writing
from intelgemm._models.opening import open_checkpoint
from intelgemm._weights import convert

MODEL = models.small("llama")
FLOATS = random_rows(8, 64, F32)
INT8 = np.arange(-128, 128).astype(np.int8).reshape(4, 64)


def converted(source, out):
    convert.Conversion(open_checkpoint(source), out).write(lambda name: None)
    return out


@pytest.fixture(scope="module", params=models.FORMATS)
def written(request, tmp_path_factory):
    write, error, exact = models.FORMATS[request.param]
    write(MODEL, folder := tmp_path_factory.mktemp("checkpoint"))
    return folder, error, exact


def test_it_loads_within_its_error(written):
    folder, error, exact = written
    layers = ig.load(folder)
    assert set(layers) == {*models.projections(MODEL), "lm_head"}
    for name, module in models.projections(MODEL).items():
        assert relative_error(layers[name].to_float(), module.weight.detach()) < error, layers.format(name)
        assert layers.requantized(name) != exact
        if module.bias is not None:
            assert relative_error(layers[name].bias, module.bias.detach()) < 0.004
        if exact and (stored := load_file(folder / "model.safetensors").get(f"{name}.weight")) is not None:
            np.testing.assert_array_equal(layers[name].to_int8()[0], stored)


def test_converting_keeps_the_bits_and_transformers_loads_it(written, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "SHARD_BYTES", 600_000)
    before, after = ig.load(written[0]), ig.load(out := converted(written[0], tmp_path / "out"))
    assert set(before) == set(after)
    for name, layer in before.items():
        assert_same_bits(after[name](x := random_rows(2, layer.ic)), layer(x))
    assert not any(after.requantized(name) for name in models.projections(MODEL))
    assert (
        relative_error(
            models.logits(transformers.AutoModelForCausalLM.from_pretrained(out)), models.logits(MODEL)
        )
        < 0.08
    )


def test_from_pretrained_generates(written, tmp_path):
    source = written[0]
    if (source / "model.gguf").exists():
        with pytest.raises(ValueError, match="run `intelgemm convert`"):
            intelgemm.torch.from_pretrained(source)
        source = converted(source, tmp_path / "out")
    model = intelgemm.torch.from_pretrained(source)
    assert relative_error(models.logits(model), models.logits(MODEL)) < 3 * written[1]
    assert model.generate(models.TOKENS, max_new_tokens=3, min_new_tokens=3, do_sample=False).shape == (1, 16)


@pytest.mark.parametrize("name", ["tied", "gpt2", "qwen3_moe", "deepseek_v3", "mixtral"])
@pytest.mark.thorough
def test_other_architectures_convert(name, tmp_path):
    (model := models.small(name)).save_pretrained(tmp_path / "in")
    assert command("convert", tmp_path / "in", tmp_path / "out").returncode == 0
    assert (
        relative_error(ig.load(tmp_path / "out")["lm_head"].to_float(), model.lm_head.weight.detach()) < 0.01
    )
    ours = [models.logits(intelgemm.torch.from_pretrained(tmp_path / folder)) for folder in ("in", "out")]
    assert_same_bits(*ours)
    assert_same_bits(ours[0], models.logits(intelgemm.torch.quantize(models.small(name))))
    theirs = models.logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"))
    # The median token, since one may be routed otherwise at a near tie.
    assert np.median(list(map(relative_error, theirs[0], models.logits(model)[0]))) < 0.05


def test_t5_keeps_its_tied_head_and_its_files(tmp_path):
    config = transformers.T5Config(vocab_size=300, d_model=64, d_ff=96, d_kv=16, num_layers=1, num_heads=4)
    (model := transformers.T5ForConditionalGeneration(config).eval()).save_pretrained(tmp_path / "in")
    (tmp_path / "in/spiece.model").write_text("pieces")
    again = transformers.AutoModelForSeq2SeqLM.from_pretrained(
        out := converted(tmp_path / "in", tmp_path / "out")
    )
    got, want = (
        each(models.TOKENS, decoder_input_ids=models.TOKENS).logits.detach() for each in (again, model)
    )
    assert relative_error(got, want) < 0.08
    assert (ig.load(out)["lm_head"].oc, (out / "spiece.model").read_text()) == (300, "pieces")


def test_stacked_experts_are_never_passed_over_in_silence(tmp_path):
    save_file(
        {"a.weight": FLOATS, "mlp.experts.down_proj": INT8.reshape(2, 2, 64)}, tmp_path / "m.safetensors"
    )
    with pytest.warns(RuntimeWarning, match=r"no layer is made of mlp\.experts\.down_proj"):
        ig.load(tmp_path)
    with pytest.raises(ValueError, match="a stack of I8 matrices"):
        converted(tmp_path, tmp_path / "out")


def test_gpt2_from_the_hub_without_torch():
    code = f"""
        import sys, numpy as np, intelgemm as ig
        from huggingface_hub import hf_hub_download
        from safetensors import safe_open
        layers = ig.load({models.GPT2!r})
        file = safe_open(hf_hub_download({models.GPT2!r}, "model.safetensors"), "numpy")
        stored, (q, scale) = file.get_tensor("h.3.attn.c_proj.weight"), layers["h.3.attn.c_proj"].to_int8()
        error = np.linalg.norm(q.T * scale - stored) / np.linalg.norm(stored)
        print(len(layers), layers["lm_head"].oc, error < 0.02, "torch" in sys.modules)
    """
    assert run_python(code) == "49 50257 True False"


def test_conv1d_without_a_config(tmp_path):
    square = random_rows(64, 64, F32)
    save_file(
        {"h.0.attn.c_proj.weight": square, "h.0.attn.c_attn.weight": random_rows(64, 192, F32)},
        tmp_path / "a.safetensors",
    )
    assert relative_error(ig.load(tmp_path)["h.0.attn.c_proj"].to_float(), square.T) < 0.01
    save_file({"h.0.attn.c_proj.weight": square}, tmp_path / "a.safetensors")
    with pytest.raises(ValueError, match=r"put config\.json beside it"):
        ig.load(tmp_path)["h.0.attn.c_proj"]


def test_a_wrong_name_gets_a_hint(tmp_path):
    save_file({"h.0.mlp.up.weight": FLOATS, "embed_tokens.weight": FLOATS}, tmp_path / "a.safetensors")
    layers = ig.load(tmp_path)
    for name, words in {
        "h.0.mlp.up.weight": "closest is 'h.0.mlp.up'",
        "embed_tokens": "is an embedding",
    }.items():
        with pytest.raises(KeyError, match=words) as caught:
            layers[name]
        assert (caught.value.args, layers.get(name)) == ((name,), None)


def test_convert_says_why_conv1d_stays_float(tmp_path):
    models.small("gpt2").save_pretrained(tmp_path / "in")
    assert "8 tensors of Conv1D" in command("convert", tmp_path / "in", tmp_path / "out").stdout


def test_part_of_a_model(tmp_path):
    save_file({"a.weight": INT8, "b.weight": INT8, "c.weight": FLOATS}, tmp_path / "one.safetensors")
    save_file({"a.weight_scale": np.ones((4, 1), F32)}, tmp_path / "two.safetensors")
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "one.safetensors").read_bytes()[:-9])
    files = {
        "a.weight": "one",
        "a.weight_scale": "two",
        "b.weight": "one",
        "b.weight_scale": "gone",
        "d.weight": "cut",
    }
    index = {"weight_map": {name: f"{file}.safetensors" for name, file in files.items()}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    layers = ig.load(tmp_path)
    np.testing.assert_array_equal(layers["a"].to_int8()[0], INT8)
    assert ("b" in layers, "c" in layers, layers["a"] is layers["a"]) == (True, False, True)
    with pytest.raises(ValueError, match=r"lacks the shard gone\.safetensors, which b\.weight_scale needs"):
        layers["b"]
    with pytest.raises(ValueError, match=r"cut\.safetensors is cut short"):
        layers["d"]
    assert ig.load(tmp_path / "one.safetensors")["c"].oc == 8


def test_gguf_experts_and_its_own_names(tmp_path):
    stack = random_rows(24, 64, F32).reshape(3, 8, 64)
    tensors = {
        "blk.0.ffn_gate_up_exps.weight": stack,
        "blk.0.ffn_down_exps.weight": stack,
        "blk.0.attn_q.weight": FLOATS,
    }
    models.gguf_file(tmp_path / "m.gguf", "qwen3moe", tensors)
    layers = ig.load(tmp_path / "m.gguf")
    assert len(layers) == 10
    wanted = {
        "model.layers.0.mlp.experts.1.up_proj": stack[1, 4:],
        "blk.0.ffn_down_exps.2": stack[2],
        "blk.0.attn_q": FLOATS,
    }
    for name, values in wanted.items():
        assert relative_error(layers[name].to_float(), values) < 0.01


SCALE = np.ones((4, 1), F32)


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({"weight": INT8}, "lacks a scale"),
        ({"weight": INT8, "weight_scale": np.ones((4, 2), F32)}, "no block or group size that fits"),
        ({"weight": INT8, "weight_scale": np.ones(3, F32)}, "must have 1 or 4 values"),
        ({"weight": INT8, "weight_scale": SCALE * np.inf}, "NaN or infinity in row 0"),
        ({"weight": INT8, "SCB": SCALE[:, 0], "weight_format": np.array(2, np.uint8)}, "old GPU layout"),
        ({"weight": FLOATS * np.nan}, "NaN or infinity"),
        ({"weight": FLOATS, "bias": SCALE}, "must be 8 finite values"),
        ({"weight": FLOATS[:, :0]}, "ic must be from 1"),
        ({"weight": INT8.view(np.uint8)}, "is U8"),
        ({"qweight": INT8.view(np.int32)}, "GPTQ"),
        (
            {"weight_packed": INT8.view(np.int32), "weight_shape": np.array([4, 256]), "weight_scale": SCALE},
            "not 8-bit",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_layer(tmp_path, tensors, words):
    save_file({f"layer.{name}": value for name, value in tensors.items()}, tmp_path / "bad.safetensors")
    with pytest.raises(ValueError, match=rf"bad\.safetensors: layer\..*{words}"):
        ig.load(tmp_path)["layer"]


def header(text):
    return len(text).to_bytes(8, "little") + text + bytes(64)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
        (b"PK\x03\x04" + bytes(99), "pickle"),
        (b"<!doctype html><title>Not found</title>", "not a safetensors or GGUF file"),
        (header(b"[1]"), "must be a JSON object"),
        (header(b'{"a":{"dtype":"F32","shape":[-1],"data_offsets":[0,4]}}'), "needs a dtype, a shape"),
        (header(b'{"a":{"dtype":"F32","shape":[9999999999,9],"data_offsets":[0,4]}}'), "4 bytes, not F32"),
        (b"GGUF\x01\0\0\0", "version 1"),
        (b"GGUF\x03\0\0\0" + b"\xff" * 16, "claims .* tensors"),
        (b"GGUF\x03\0\0\0" + b"\x01" + bytes(15) + b"\xff" * 8, "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file(tmp_path, data, words):
    (tmp_path / "weights").write_bytes(data)
    with pytest.raises(ValueError, match=f"weights.*{words}"):
        ig.load(tmp_path / "weights")


def test_gguf_that_we_cannot_read(tmp_path, monkeypatch):
    monkeypatch.setattr("intelgemm._files.gguf.find_spec", lambda name: None)
    path = tmp_path / "m.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor(
        "blk.0.ffn_up.weight", np.zeros((2, 50), np.uint8), raw_dtype=gguf.GGMLQuantizationType.IQ1_S
    )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with pytest.raises(ValueError, match=r"m\.gguf: .* IQ1_S, which needs the gguf package"):
        ig.load(path)["blk.0.ffn_up"]
    models.gguf_file(path, "llama", {"blk.0.attn_q.weight": FLOATS, "blk.0.ffn_up.weight": FLOATS})
    assert ig.load(path)["blk.0.ffn_up"].oc == 8  # it needs no head count
    with pytest.raises(ValueError, match="head_count"):
        ig.load(path)["blk.0.attn_q"]
    os.truncate(path, path.stat().st_size - 40)
    with pytest.raises(ValueError, match=r"m\.gguf is cut short"):
        ig.load(path)
    path.write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ValueError, match="Git LFS pointer"):
        ig.load(tmp_path)


def test_missing_sources_and_pickles(tmp_path):
    for source in (tmp_path, tmp_path / "nothing", "nothing.safetensors"):
        with pytest.raises(FileNotFoundError, match=str(source)):
            ig.load(source)
    torch.save({"a.weight": torch.ones(2, 2)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="only pickles"):
        ig.load(tmp_path)


@pytest.mark.thorough
def test_a_failed_conversion_leaves_nothing(tmp_path):
    source = tmp_path / "in"
    source.mkdir()
    save_file(
        {f"l{index}.weight": random_rows(256, 512, F32) for index in range(400)}, source / "model.safetensors"
    )
    before = (source / "model.safetensors").stat().st_mtime_ns
    line = [sys.executable, "-m", "intelgemm", "convert", source, tmp_path / "out"]

    full = subprocess.run(
        line,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20,) * 2),
    )
    assert (full.returncode, "File too large" in full.stderr) == (2, True)
    for ending in (signal.SIGINT, signal.SIGTERM):
        with subprocess.Popen(line, stderr=subprocess.PIPE, preexec_fn=heed_ctrl_c) as child:
            while child.poll() is None and len(list(tmp_path.iterdir())) == 1:
                time.sleep(0.002)
            child.send_signal(ending)
            assert b"interrupted" in child.stderr.read()
    assert "is there already" in command("convert", source, source).stderr
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["in", "model.safetensors"]
    assert (source / "model.safetensors").stat().st_mtime_ns == before


def test_what_a_kill_leaves_never_loads_as_a_whole_model(tmp_path, monkeypatch):
    save_file({f"l{index}.weight": FLOATS for index in range(3)}, tmp_path / "model.safetensors")
    monkeypatch.setattr(writing, "SHARD_BYTES", 1)
    seen = []

    def look(label):
        (hidden,) = tmp_path.glob("out/.*")
        with pytest.raises((OSError, ValueError)):
            list(ig.load(hidden).values())
        seen.append(label)

    convert.Conversion(open_checkpoint(tmp_path), tmp_path / "out/model").write(look)
    assert seen == list(ig.load(tmp_path / "out/model")) == ["l0", "l1", "l2"]
