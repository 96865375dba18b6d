"""`intelgemm prepare`, and the folders that it writes."""

import json
import re
import shutil
import zlib

import networks
import numpy as np
import pytest
import talkers
from helpers import command, team
from networks import CONFIG, all_logits, tokens
from reference import assert_same_bits, relative_error

import intelgemm as ig
from intelgemm import _core
from intelgemm._base.progress import no_bar
from intelgemm._cli import main
from intelgemm._files import manifest
from intelgemm._graph import trial
from intelgemm._layers.filling import tensor_in
from intelgemm._layers.options import LayerOptions
from intelgemm._models.opening import open_checkpoint
from intelgemm._models.writing import Preparation
from intelgemm._weights import writer

MODELS = {
    "dense": CONFIG | {"hidden_size": 96},
    "latent": networks.INDEXED,
    "hybrid": networks.HYBRID,
    "biased experts": networks.SINKS,
    "tied": networks.GEMMA,
    "joined": {name: value for name, value in networks.SIZES.items() if name != "head_dim"}
    | {"model_type": "phi3", "hidden_size": 96},
}
TEXT = tokens(40)


def prepare(source, out, bits=None, bar=no_bar):
    """With the sample that loading takes."""
    options = LayerOptions.of(team(2), "int8+", bits, None)
    Preparation(open_checkpoint(source), out, options).write(None, bar)
    return out


@pytest.mark.parametrize("bits", [None, 4, 5, 6])
@pytest.mark.parametrize("model", MODELS)
def test_it_gives_the_bits_of_its_source(model, bits, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "FILE_BYTES", 30_000)
    tensors = networks.tensors_of(MODELS[model])
    if model == "dense":  # a loud unit, which is balanced after its matrix has been rounded once
        tensors["model.layers.0.mlp.up_proj.weight"][3] *= 50
    source = networks.write(tmp_path / "source", MODELS[model], tensors)
    wanted = all_logits(networks.load(source, bits=bits), TEXT)
    out = prepare(source, tmp_path / "out", bits)
    shutil.rmtree(source)
    assert len(list(out.glob("*.safetensors"))) > 1
    assert_same_bits(all_logits(networks.load(out, threads=3), TEXT), wanted)
    assert_same_bits(all_logits(networks.load(out, bits=bits or 8), TEXT), wanted)

    # Any other reader sees the model's own weights.
    opened = open_checkpoint(out)
    for name, values in tensors.items():
        got = opened.weight(name.removesuffix(".weight")).dense() if values.ndim == 2 else opened.read(name)
        assert relative_error(got, values) < (0.25 if bits else 0.03), name


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("talker")
    source = talkers.write(folder / "source", talkers.CONFIG | {"max_position_embeddings": 64})
    done = command("prepare", source, folder / "out", "--bits", 5)
    assert done.returncode == 0, done.stderr
    return source, folder / "out", done.stdout


def test_it_reports_its_distance_from_8_bits(talker):
    source, out, said = talker
    text = tokens(64)
    wanted, got = (all_logits(networks.load(each), text).astype(float) for each in (source, out))
    wanted, got = (each - np.log(np.exp(each).sum(axis=1, keepdims=True)) for each in (wanted, got))
    divergence = (np.exp(wanted) * (wanted - got)).sum(axis=1).mean()
    assert "the 8-bit model" in said
    assert 0.5 < float(re.search(r"KL divergence +([\d.]+)", said)[1]) / divergence < 2


def test_every_command_takes_it(talker, tmp_path, capsys):
    _, out, _ = talker
    (tmp_path / "text").write_text("Some words to score. " * 20)
    assert main(["score", str(out), str(tmp_path / "text"), "--against", str(out), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["kl_divergence"] < 0.01
    assert command("generate", out, "Hello", "--max-new-tokens", 3).returncode == 0
    assert main(["convert", str(out), str(tmp_path / "converted"), "--bits", "8"]) == 0
    assert main(["prepare", str(out), str(tmp_path / "again")]) == 0
    wanted = all_logits(networks.load(out), TEXT)
    assert_same_bits(all_logits(networks.load(tmp_path / "again"), TEXT), wanted)
    assert relative_error(all_logits(networks.load(tmp_path / "converted"), TEXT), wanted) < 0.1
    assert ig.load(out).format("model.layers.0.mlp.up_proj") == "prepared 5-bit levels"


def test_a_text_as_the_sample(talker, tmp_path, capsys):
    source, _, _ = talker
    text = tmp_path / "text"
    line = ["prepare", str(source), str(tmp_path / "out"), "--text", str(text)]
    text.write_text("Too short.")
    assert main([*line, "--bits", "4"]) == 2
    assert main(line) == 2
    assert re.search("at least 128 tokens.*\n.*--text has no use", capsys.readouterr().err)
    assert [path.name for path in tmp_path.iterdir()] == ["text"]
    text.write_text("A longer text, with some words in it. " * 30)
    assert main([*line, "--bits", "4"]) == 0
    assert networks.load(tmp_path / "out").nbytes < networks.load(source).nbytes


def test_it_appears_only_when_it_is_whole(talker, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "FILE_BYTES", 1)
    finish = writer.PreparedWriter.finish

    def interrupted(*arguments):
        finish(*arguments)
        assert not (tmp_path / "out").exists()
        raise KeyboardInterrupt

    monkeypatch.setattr(writer.PreparedWriter, "finish", interrupted)
    with pytest.raises(KeyboardInterrupt):
        prepare(talker[0], tmp_path / "out")
    assert not list(tmp_path.iterdir())
    with pytest.raises(FileExistsError):
        prepare(talker[0], talker[1])


@pytest.mark.parametrize("name", [manifest.NAME, manifest.file_name(1)])
def test_damage_is_noticed_or_harmless(talker, name, tmp_path):
    out = shutil.copytree(talker[1], tmp_path / "out")
    wanted = all_logits(networks.load(out), TEXT)
    whole = (out / name).read_bytes()
    rng = np.random.default_rng(0)
    noticed = 0
    places = [*rng.integers(len(whole), size=25), *rng.integers(min(len(whole), 9000), size=15)]
    for place in places:
        damaged = bytearray(whole)
        damaged[place] ^= 1 << rng.integers(8)
        (out / name).write_bytes(damaged)
        try:
            assert_same_bits(all_logits(networks.load(out), TEXT), wanted)
        except ValueError as error:
            noticed += str(out) in str(error)
    assert noticed >= len(places) - 2
    (out / name).write_bytes(whole[:-9])
    with pytest.raises(ValueError, match=r"damaged|cut short"):
        networks.load(out)
    (out / name).unlink()
    with pytest.raises(ValueError, match=f"lacks {name}"):
        networks.load(out)


def test_changed_side_files_are_named_and_an_adapter_is_refused(talker, tmp_path):
    out = shutil.copytree(talker[1], tmp_path / "out")
    (out / "config.json").write_text((out / "config.json").read_text() + " ")
    (out / "generation_config.json").unlink()
    with pytest.warns(RuntimeWarning, match="since the model was prepared") as warned:
        networks.load(out)
    assert re.search(
        "config.json has changed.*generation_config.json has gone", str([each.message for each in warned])
    )
    (out / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="has an adapter"):
        networks.load(out)


@pytest.mark.parametrize("setting", ["vocab_size=100", "num_hidden_layers=3", "temperature=0"])
def test_wrong_settings_are_refused_before_the_sample_runs(talker, setting, tmp_path, capsys):
    (tmp_path / "text").write_text("A longer text, with some words in it. " * 30)
    line = [
        "prepare",
        talker[0],
        tmp_path / "out",
        "--bits",
        4,
        "--text",
        tmp_path / "text",
        "--set",
        setting,
    ]
    assert main(list(map(str, line))) == 2
    assert re.search("settings call for|as you load it", capsys.readouterr().err)


def test_a_low_bit_source_keeps_its_groups(tmp_path, capsys):
    source = networks.write(
        tmp_path / "source", CONFIG | {"hidden_size": 96, "intermediate_size": 64, "head_dim": 16}
    )
    assert main(["convert", str(source), str(tmp_path / "w4"), "--bits", "4"]) == 0
    assert main(["prepare", str(tmp_path / "w4"), str(tmp_path / "out")]) == 0
    assert "bit for bit" in capsys.readouterr().out.splitlines()[-1]
    wanted = all_logits(networks.load(tmp_path / "w4"), TEXT)
    for bits in (None, 4):
        assert_same_bits(all_logits(networks.load(tmp_path / "out", bits=bits), TEXT), wanted)
    assert not ig.load(tmp_path / "out").requantized("model.layers.0.mlp.up_proj")


def test_convert_refuses_experts_that_were_taken_apart(tmp_path, capsys):
    out = prepare(networks.write(tmp_path / "source", networks.SINKS), tmp_path / "out")
    assert main(["convert", str(out), str(tmp_path / "converted")]) == 2
    assert "convert its source" in capsys.readouterr().err


def test_a_later_version_and_other_settings_are_refused(talker, tmp_path):
    out = shutil.copytree(talker[1], tmp_path / "out")
    with pytest.raises(ValueError, match="the settings call for"):
        networks.load(out, settings={"intermediate_size": 64})
    (out / manifest.NAME).write_text('{"version": 2}')
    with pytest.raises(ValueError, match="version 2 of its format"):
        networks.load(out)


def test_the_trials_result_is_kept_for_as_long_as_it_holds(tmp_path, monkeypatch):
    tensors = networks.tensors_of(CONFIG)
    tensors["model.layers.1.self_attn.k_norm.weight"][3] *= 200
    out = prepare(networks.write(tmp_path / "source", CONFIG, tensors), tmp_path / "out")
    assert manifest.read_manifest(out / manifest.NAME).uneven_attentions == [1]
    trials = []
    monkeypatch.setattr(trial, "steps_that_need_two_planes", lambda *arguments: trials.append(1) or set())
    assert "16-bit attention in 1 of" in repr(networks.load(out))
    assert not trials
    networks.load(out, settings={"rope_theta": 77.0})
    networks.load(out, bits=6)
    assert len(trials) == 2


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_stored_integers(bits):
    integers = np.random.default_rng(0).integers(-(1 << bits - 1), 1 << bits - 1, (5, 77), np.int8)
    stored = manifest.to_bytes(integers, bits)
    assert stored.shape == (5, 10 * bits)
    matrix = _core.StoredMatrix(_core.LAYOUTS.index("planes"), tensor_in(stored.view(np.int8)), 77)
    matrix.set_integers(_core.FORMATS[f"{bits}-bit"])
    floats = np.empty((5, 77), np.float32)
    assert matrix.read_floats("portable", 0, floats) is None
    np.testing.assert_array_equal(floats, integers)


@pytest.mark.parametrize("width", [1, 7, 8, 9, 63, 1000, 4099])
def test_checksums_are_zlibs(width):
    rows = np.random.default_rng(0).integers(0, 256, (37, width), np.uint8)
    assert _core.checksums(rows, 5).tolist() == [zlib.crc32(rows[at : at + 16].data, 5) for at in (0, 16, 32)]
