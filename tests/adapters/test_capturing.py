"""torch can capture or fake a converted model's tensors, and none of that crashes the process."""

import gc
import weakref

import models
import pytest
import torch
from helpers import run_python
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import intelgemm as ig
from intelgemm.torch import quantize

X = torch.randn(3, 192)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(params=["Linear", "MLP"])
def module(request):
    return quantize(
        nn.Sequential(nn.Linear(192, 32))
        if request.param == "Linear"
        else models.small("llama").model.layers[0].mlp
    )


@pytest.mark.parametrize(
    "capture",
    [
        lambda module: make_fx(module)(X * 0),
        lambda module: torch.export.export(module, (X * 0,)).module(),
        torch.func.functionalize,
    ],
    ids=["make_fx", "export", "functionalize"],
)
def test_a_captured_module_gives_the_same(module, capture):
    assert torch.equal(capture(module)(X), module(X))


def test_fake_tensors(module):
    shape = module(X).shape
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert module(X).shape == module(mode.from_tensor(X)).shape == shape


def test_a_tensor_without_memory_is_refused(module):
    x = X.clone()[1:]
    x.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="with memory"):
        module(x)
    with pytest.raises(TypeError, match="outside any tracing"):
        make_fx(lambda x: ig.Linear(X.numpy())(x))(X)


@pytest.mark.thorough
def test_an_exported_graph_in_another_process(module, tmp_path):
    torch.export.save(torch.export.export(module, (X,)), tmp_path / "graph.pt2")
    code = f"""
        import torch, intelgemm.torch
        try:
            torch.export.load({str(tmp_path / "graph.pt2")!r}).module()(torch.ones(3, 192))
        except RuntimeError as error:
            print(error)
    """
    assert "belongs to another process" in run_python(code)


def test_one_graph_serves_many_blocks():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    for seed in range(3):
        for layer in quantize(models.small("llama", seed)).model.layers:
            compiled = torch.compile(layer.mlp, backend=backend, fullgraph=True)
            assert torch.equal(compiled(X), layer.mlp(X))
    assert len(graphs) == 1


def test_a_deleted_model_is_freed_at_once():
    model = quantize(models.small("llama"))
    gc.collect()
    gc.disable()
    try:
        mlp = weakref.ref(model.model.layers[0].mlp)
        del model
        assert mlp() is None
    finally:
        gc.enable()
