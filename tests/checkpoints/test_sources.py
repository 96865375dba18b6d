"""A source that changes or fails while it is read never gives a mixture, or a part for the whole."""

import shutil

import gguf
import hub
import models
import networks
import pytest
from helpers import command, run_python
from reference import F32, random_rows

import intelgemm as ig
from intelgemm._models.opening import open_checkpoint
from intelgemm._weights.convert import Conversion

START = "import time; time.sleep = lambda seconds: None\nimport numpy as np, pathlib, intelgemm as ig\n"


@pytest.fixture
def branches(tmp_path):
    (root := tmp_path / "branches").mkdir()
    for seed, name in enumerate(["first", "second"]):
        models.small("tied", seed).save_pretrained(root / name, max_shard_size="600KB")
    (root / "main").symlink_to("first")
    return root


def test_a_replaced_file(tmp_path):
    layers = ig.load(networks.write(tmp_path))
    networks.write(tmp_path, tensors=networks.tensors_of(networks.CONFIG, seed=1))
    with pytest.raises(ValueError, match="has changed since it was opened"):
        layers["lm_head"]


def test_a_revision_is_taken_and_then_kept(branches):
    code = f"""
root, name = pathlib.Path({str(branches)!r}), "model.layers.1.mlp.down_proj"
layers = ig.load("owner/name")
(root / "main").unlink(), (root / "main").symlink_to("second")
for got, branch in ((layers, "first"), (ig.load("owner/name", revision="second"), "second")):
    print(np.array_equal(got[name].to_float(), ig.load(root / branch)[name].to_float()))
"""
    with hub.serving(branches) as variables:
        assert run_python(START + code, **variables) == "True\nTrue"


def test_a_server_error_is_no_absent_file(branches):
    code = "try:\n    ig.load('owner/name')\nexcept OSError as error:\n    print(error)"
    with hub.serving(branches, failing=["config.json"]) as variables:
        assert "503" in run_python(START + code, **variables)


def test_a_mirrors_plain_404_is_an_absent_file(branches):
    with hub.serving(branches, is_mirror=True) as variables:
        assert run_python(START + "print(ig.load('owner/name')['lm_head'].ic)", **variables) == "192"


def test_a_named_gguf_file(branches):
    (branches / "main/Q8").mkdir()
    models.gguf_file(branches / "main/Q8/m.gguf", "llama", {"blk.7.ffn_up.weight": random_rows(4, 32, F32)})
    code = "print(*ig.load('owner/name/Q8/m.gguf'), *ig.load('owner/name', gguf_file='Q8/m.gguf'))"
    with hub.serving(branches) as variables:
        assert run_python(START + code, **variables).split() == ["model.layers.7.mlp.up_proj"] * 2


@pytest.mark.parametrize("kind", ["safetensors", "gguf"])
def test_a_refusal_comes_before_the_weights_are_downloaded(tmp_path, kind):
    (main := tmp_path / "branches/main").mkdir(parents=True)
    if kind == "gguf":
        sizes = {"block_count": 1, "embedding_length": 32, "feed_forward_length": 32, "head_count": 2}
        tensors = {"token_embd.weight": random_rows(4, 32, F32)}
        models.gguf_file(main / "m.gguf", "llama", tensors, "F32", clamp_kqv=8.0, **sizes)
    else:
        networks.write(main, clamp_kqv=8.0)
    code = "try:\n    ig.Decoder.load('owner/name')\nexcept ValueError as error:\n    print(error)"
    with hub.serving(main.parent) as variables:
        assert "clamp_kqv = 8.0" in run_python(START + code, **variables)
    assert not list((tmp_path / "cache").rglob(f"*.{kind}"))


def test_a_config_beside_a_gguf_file_does_not_refuse_it(tmp_path):
    (main := tmp_path / "branches/main").mkdir(parents=True)
    (main / "config.json").write_text('{"model_type": "unheard_of"}')
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    tensors = networks.tensors_of(networks.SIZES | {"model_type": "llama"})
    sizes = {"block_count": 2, "embedding_length": 80, "feed_forward_length": 100, "context_length": 77}
    sizes |= {"head_count": 6, "head_count_kv": 2, "key_length": 24}
    renamed = {names.get_name(name, [".weight"]): each for name, each in tensors.items()}
    models.gguf_file(main / "m.gguf", "llama", renamed, "F32", **sizes)
    with hub.serving(main.parent) as variables:
        assert run_python(START + "print(ig.Decoder.load('owner/name').context)", **variables) == "77"


def test_a_gated_model(branches):
    code = "try:\n    ig.load('owner/name')\nexcept PermissionError as error:\n    print(error)"
    with hub.serving(branches, is_gated=True) as variables:
        assert "gated" in run_python(START + code, **variables)


@pytest.mark.thorough
def test_a_downloaded_model_runs_without_a_login(branches):
    code = START + "print(ig.Decoder.load('owner/name').context)"
    with hub.serving(branches) as variables:
        context = run_python(code, **variables)
    shutil.rmtree(branches.with_name("cache") / "models--owner--name/.no_exist")  # other tools leave none
    with hub.serving(branches, is_gated=True) as variables:
        assert run_python(code, **variables) == context
        branches.with_name("down").write_text("401")
        assert run_python(code, **variables) == context


def test_convert_keeps_the_usual_files_where_none_are_listed(tmp_path, monkeypatch):
    def refuse(depth):
        raise FileNotFoundError

    checkpoint = open_checkpoint(networks.write(tmp_path / "source"))
    name = "additional_chat_templates/tool_use.jinja"
    (tmp_path / "source" / name).parent.mkdir()
    (tmp_path / "source" / name).write_text("tools")
    monkeypatch.setattr(checkpoint.place, "names", refuse)
    with pytest.warns(RuntimeWarning, match="only the usual ones"):
        Conversion(checkpoint, tmp_path / "out").write(print)
    assert (tmp_path / "out" / name).read_text() == "tools"


@pytest.mark.thorough
def test_a_type_names_a_gguf_file_which_then_runs_without_the_hub(branches):
    for layer, kind in enumerate(["Q4_K", "Q4_K_M"]):
        (folder := branches / "gguf" / kind).mkdir(parents=True)
        tensors = {f"blk.{layer}.ffn_up.weight": random_rows(4, 32, F32)}
        models.gguf_file(folder / f"m-{kind}-00001-of-00001.gguf", "any", tensors)
    code = START + "print(*ig.load('owner/name:q4_k_m', revision='gguf'))\n"
    unnamed = (
        "try:\n    ig.load('owner/name', revision='gguf')\nexcept ValueError as error:\n    print(error)"
    )
    with hub.serving(branches) as variables:
        name, refusal = run_python(code + unnamed, **variables).split("\n")
        assert (name, "Q4_K_M/m-Q4_K_M" in refusal) == ("blk.1.ffn_up", True)
        branches.with_name("down").touch()
        for offline in "01":
            assert run_python(code, **variables | {"HF_HUB_OFFLINE": offline}) == name
        for status in ("401", "403", "429"):  # as for an expired login, from a proxy, and when it is busy
            branches.with_name("down").write_text(status)
            assert run_python(code, **variables) == name


def test_offline_weights_that_were_never_downloaded_are_called_that(tmp_path):
    repository = tmp_path / "models--owner--name"
    for name, text in {"refs/main": "1" * 40, f"snapshots/{'1' * 40}/config.json": "{}"}.items():
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_text(text)
    done = command("generate", "owner/name", "Hello", HF_HUB_CACHE=str(tmp_path), HF_HUB_OFFLINE="1")
    assert "weights of owner/name have not been downloaded" in done.stderr


@pytest.mark.parametrize("exists", [False, True])
def test_a_conversion_that_cannot_be_named_is_kept(tmp_path, exists):
    out = tmp_path / "results/out"
    if exists:
        out.mkdir(parents=True)
    conversion = Conversion(open_checkpoint(networks.write(tmp_path / "source")), out)
    out.mkdir(exist_ok=True)
    (out / "theirs").touch()
    with pytest.raises(OSError, match="The result is in") as caught:
        conversion.write(lambda name: None)
    assert "lm_head" in ig.load(str(caught.value).rpartition(" in ")[2])


def test_an_empty_folder_is_filled_in_place(tmp_path):
    source = networks.write(tmp_path / "source")
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/short.jinja").write_text("{}")
    (out := tmp_path / "out").mkdir()
    before = out.stat().st_ino
    Conversion(open_checkpoint(source), out).write(lambda name: None)
    assert (out.stat().st_ino, (out / "additional_chat_templates/short.jinja").read_text()) == (before, "{}")
    assert ig.Decoder.load(out).vocab_size == 211


@pytest.mark.parametrize("offline", "01")
def test_an_id_that_the_hub_does_not_allow_is_a_missing_file(branches, offline):
    code = "try:\n    ig.load('my--model')\nexcept FileNotFoundError as error:\n    print(error)"
    with hub.serving(branches) as variables:
        assert "no file or folder" in run_python(START + code, **variables | {"HF_HUB_OFFLINE": offline})


@pytest.mark.parametrize(("stored", "listed"), [(["output"], ["output"]), ([], ["lm_head"])])
def test_an_unknown_gguf_architecture_is_tied_only_if_it_has_no_head(tmp_path, stored, listed):
    tensors = {f"{name}.weight": random_rows(4, 32, F32) for name in ["token_embd", *stored]}
    models.gguf_file(tmp_path / "m.gguf", "falcon", tensors)
    assert list(ig.load(tmp_path / "m.gguf")) == listed
