"""Of several GGUF files, the model is chosen."""

import functools

import gguf
import models
import numpy as np
import pytest

import intelgemm as ig

WEIGHT = np.ones((2, 32), np.float32)


def folder_of(folder, *names):
    """Each file's one layer is named after its place in the list. An `adapter` says that it is one."""
    for index, name in enumerate(names):
        (folder / name).parent.mkdir(exist_ok=True)
        kind = {"type": "adapter"} if "tuned" in name else {}
        models.gguf_file(folder / name, "any", {f"file{index}.weight": WEIGHT}, **kind)
    return folder


@pytest.mark.parametrize(
    "names",
    [
        ["M-Q4_K_M.gguf", "mtp-M-Q8_0.gguf", "MTP/M-Q8_0.gguf", "eagle3-M-Q8_0.gguf", "M-mmproj-Q8_0.gguf"],
        ["Q4_K_M/M-Q4_K_M-00001-of-00001.gguf", "imatrix_unsloth.gguf", "M.imatrix.gguf"],
        ["Q8_0/M-Q8_0-00001-of-00001.gguf", "M-UD-TQ1_0.gguf", "Q4_K_M/M-Q4_K_M-00001-of-00001.gguf"],
        ["Eagle2-Q4_K_M-imatrix.gguf", "M-draft-Q8_0.gguf", ".cache/M-Q8_0.gguf"],
        ["M-MTP-Q4_K_M.gguf", "tuned-Q8_0.gguf"],
    ],
    ids=lambda names: names[1],
)
def test_the_model_is_taken(tmp_path, names):
    assert list(ig.load(folder_of(tmp_path, *names))) == ["file0"]


def test_a_type_names_the_model_and_not_its_draft_head(tmp_path):
    assert list(ig.load(f"{folder_of(tmp_path, 'M-Q8_0.gguf', 'dflash-M-Q8_0.gguf')}:q8_0")) == ["file0"]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["M-TQ1_0.gguf", "Q4_K_M/M-Q4_K_M.gguf"], "several"),
        (["mtp-M-Q8_0.gguf", "mmproj.gguf"], "and no model"),
    ],
)
def test_no_file_is_guessed(tmp_path, names, cause):
    with pytest.raises(ValueError, match=cause):
        ig.load(folder_of(tmp_path, *names))


def test_an_adapter_is_not_ignored(tmp_path):
    (folder_of(tmp_path, "M.gguf") / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="has an adapter"):
        ig.load(tmp_path)
    assert list(ig.load(tmp_path / "M.gguf")) == ["file0"]


def test_a_renamed_part_is_called_a_part(tmp_path, monkeypatch):
    monkeypatch.setattr(gguf, "GGUFWriter", functools.partial(gguf.GGUFWriter, split_max_tensors=1))
    models.gguf_file(tmp_path / "m.gguf", "any", {"a.weight": WEIGHT, "b.weight": WEIGHT})
    assert list(ig.load(tmp_path)) == ["a", "b"]
    with pytest.raises(ValueError, match="one part of a model that is split into 2"):
        ig.load((tmp_path / "m-00001-of-00002.gguf").rename(tmp_path / "m.gguf"))
