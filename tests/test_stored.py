"""Files that released versions wrote. The files in data/ never change, and every release must open them.

What a pickle names must stay for ever, so new pickles are held to a few names.
"""

import io
import pickle
import pickletools
import sys
import zipfile

import numpy as np
import pytest
import reference as ref
import torch
from helpers import TESTS
from torch import nn

import intelgemm as ig
from intelgemm._models.opening import open_checkpoint
from intelgemm._planning import tuning


class Gated(nn.Module):
    """data/modules-v1.pt names this class."""

    def forward(self, x):
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


def stored_pickle(name):
    return pickle.loads((TESTS / "data" / name).read_bytes())


def test_layers_in_format_1():
    stored = stored_pickle("layers-v1.pickle")
    x = stored["x"]
    routing = np.array([[1, 0]]), np.float32([[0.25, 0.75]])
    ref.assert_same_bits(stored["linear"](x), stored["results"]["linear"])
    ref.assert_same_bits(np.hstack(stored["multi"](x)), stored["results"]["multi"])
    ref.assert_same_bits(stored["mlp"](x), stored["results"]["mlp"])
    ref.assert_same_bits(stored["moe"](x, *routing), stored["results"]["moe"])


def test_layers_with_groups_in_format_1():
    """Each number of bits, and a layer with offsets and reordered columns."""
    stored = stored_pickle("groups-v1.pickle")
    assert [layer.bits for layer in stored["layers"]] == [4, 5, 6, 8, 4]
    for layer, result in zip(stored["layers"], stored["results"], strict=True):
        ref.assert_same_bits(layer(stored["x"]), result)


def test_torch_modules_in_format_1():
    """An embedding, a fused MLP, a Conv1D and a tied head."""
    stored = torch.load(TESTS / "data/modules-v1.pt", weights_only=False)
    model = stored["model"]
    assert torch.equal(model(stored["tokens"]), stored["result"])
    model.load_state_dict(model.state_dict())
    assert torch.equal(model(stored["tokens"]), stored["result"])


def test_converted_experts_in_format_1():
    stored = torch.load(TESTS / "data/experts-v1.pt", weights_only=False)
    assert torch.equal(stored["experts"](*stored["arguments"]), stored["result"])


def test_a_plan_in_format_1():
    stored = stored_pickle("plan-v1.pickle")
    plan = stored["plan"]
    assert type(plan) is ig.Plan
    assert str(plan) == stored["text"]
    assert plan.shares == stored["shares"]
    assert pickle.loads(pickle.dumps(plan)) == plan


def our_names_in(data):
    """The globals of ours that a pickle in protocol 2 imports, as "module name"."""
    imported = {argument for opcode, argument, _ in pickletools.genops(data) if opcode.name == "GLOBAL"}
    return {name for name in imported if name.startswith("intelgemm")}


def test_new_pickles_of_layers_and_plans_name_one_module():
    everything = [stored_pickle(f"{kind}-v1.pickle") for kind in ("layers", "groups", "plan")]
    assert our_names_in(pickle.dumps(everything, protocol=2)) == {
        "intelgemm._pickles restore_linear",
        "intelgemm._pickles restore_grouped_linear",
        "intelgemm._pickles restore_fused",
        "intelgemm._pickles restore_plan",
    }


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_new_pickles_open_without_the_former_modules(monkeypatch, protocol):
    layers = stored_pickle("layers-v1.pickle")
    groups = stored_pickle("groups-v1.pickle")
    plan = groups["layers"][0].plan(3)
    for name in ("_linear", "_fused", "_plan"):
        monkeypatch.delitem(sys.modules, f"intelgemm.{name}")

    layers, groups, same_plan = pickle.loads(pickle.dumps((layers, groups, plan), protocol))
    assert same_plan == plan
    ref.assert_same_bits(layers["mlp"](layers["x"]), layers["results"]["mlp"])
    for layer, result in zip(groups["layers"], groups["results"], strict=True):
        ref.assert_same_bits(layer(groups["x"]), result)


@pytest.mark.parametrize("name", ["modules-v1.pt", "experts-v1.pt"])
def test_a_saved_torch_model_adds_only_names_that_released_files_have(name):
    def names_in(file):
        with zipfile.ZipFile(file) as archive:
            (member,) = [member for member in archive.namelist() if member.endswith("data.pkl")]
            return our_names_in(archive.read(member))

    released = TESTS / "data" / name
    saved = io.BytesIO()
    torch.save(torch.load(released, weights_only=False), saved)
    of_torch = {name for name in names_in(released) if name.startswith("intelgemm.torch.")}
    of_layers = {"intelgemm._pickles restore_linear", "intelgemm._pickles restore_fused"}
    assert of_torch <= names_in(saved) <= of_torch | of_layers


def test_a_subclass_is_pickled_as_its_base():
    class Subclass(ig.Linear):
        pass

    layer = Subclass(np.eye(4, dtype=np.float32))
    loaded = pickle.loads(pickle.dumps(layer))
    assert type(loaded) is ig.Linear
    ref.assert_same_bits(loaded.to_float(), layer.to_float())


def test_a_converted_checkpoint_in_format_1():
    layers = ig.load(TESTS / "data/converted-v1")
    results = np.load(TESTS / "data/converted-v1.npz")
    assert set(layers) == set(results)
    for name, layer in layers.items():
        ref.assert_same_bits(layer(np.linspace(-1, 2, layer.ic, dtype=np.float32)), results[name])


@pytest.mark.parametrize("bits", [4, 8])
def test_a_prepared_model_in_format_1(bits):
    """A decoder's last bits may change between releases, and its weights may not."""
    folder = TESTS / f"data/prepared-v1-{bits}"
    results = np.load(folder.with_suffix(".npz"))
    net = ig.Decoder.load(folder, activations="int8x2")
    assert ref.relative_error(net(range(20), net.new_cache(), all_logits=True), results["logits"]) < 0.01
    checkpoint = open_checkpoint(folder)
    for module in checkpoint.matrices():
        weights = checkpoint.weight(module).dense()
        np.testing.assert_allclose(weights.sum(axis=1), results[module], rtol=1e-4, atol=1e-5)


def test_a_tuning_file_in_format_1():
    ((key, entry),) = tuning.parse((TESTS / "data/tuning-v1.json").read_bytes()).items()
    ((case, knobs),) = entry.knobs.items()
    assert key == ("AMD EPYC (family 25, model 1)", "2")
    assert round(entry.costs.team_gbps, 2) == 8.13
    assert round(entry.costs.rates["avx2"].products, 2) == 11.08
    assert case == tuning.Case(4, 7168, 160, "int8", "avx2", "int8")
    assert knobs["hint"] == "nta"
    assert knobs["distance"] == 2048
    assert len(knobs) == 11
