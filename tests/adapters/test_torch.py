"""A converted model is still a torch model."""

import copy
import io
from dataclasses import replace

import models
import numpy as np
import pytest
import reference as ref
import torch
import transformers
from reference import assert_same_bits, relative_error
from torch import nn

import intelgemm as ig
from intelgemm.torch import _quantize, from_pretrained, quantize
from intelgemm.torch._modules import Int8Experts, Int8Linear

X = torch.from_numpy(ref.random_rows(3, 40, ref.F32))


class Gated(nn.Module):
    def __init__(self, formula=0, activation=None):
        super().__init__()
        self.a = nn.Linear(40, 50)
        self.b = nn.Linear(40, 50)
        self.c = nn.Linear(50, 40)
        self.act = activation or nn.SiLU()
        self.formula = formula

    def forward(self, x):
        return [
            lambda: self.c(self.act(self.a(x)) * self.b(x)),
            lambda: self.c(self.a(x) * nn.functional.gelu(self.b(x), approximate="tanh")),
            lambda: self.c(self.act(self.a(x)) * self.b(x)) * 2,
            lambda: self.c(self.act(self.a(x)) + self.b(x)),
            lambda: self.c(self.act(self.a(x).clamp(max=0.1)) * self.b(x)),
            lambda: (
                self.c(self.act(self.a(x)) * self.b(x)) * 1
                if self.training
                else self.c(self.act(self.a(x)) * self.b(x))
            ),
        ][self.formula]()


@pytest.mark.parametrize(
    ("dtype", "ours"), list(zip((torch.bfloat16, torch.float16, torch.float32), ref.DTYPES, strict=True))
)
def test_plain_layers_take_and_give_tensors(dtype, ours):
    weight = torch.randn(24, 40).to(dtype)
    x = X.to(dtype)
    layer = ig.Linear(nn.Parameter(weight), torch.ones(24))
    want = torch.from_numpy(
        ref.linear(x.float().numpy().astype(ours), *layer.to_int8(), np.ones(24)).astype(ref.F32)
    ).to(dtype)
    out = torch.empty(24, 3, dtype=dtype).T
    for y in (layer(x), layer(x.T.contiguous().T), ig.MultiLinear([layer])(x)[0], layer(x, out=out), out):
        assert y.dtype == dtype
        assert torch.equal(y, want)
    assert torch.equal(ig.quantize_rows(weight)[0], torch.from_numpy(layer.to_int8()[0]))
    for bad, error, words in [
        (x.double(), TypeError, "float64"),
        (x[:, 1:], ValueError, "39"),
        (x.to("meta"), TypeError, "CPU"),
    ]:
        with pytest.raises(error, match=words):
            layer(bad)


@pytest.mark.parametrize("name", models.CONFIGS)
def test_models_stay_near_their_floats(name):
    model = models.small(name)
    routings = {}

    # A random router has near ties, and a token that changes experts changes altogether. So the int8
    # model takes the float one's choices here, and its own in the next test.
    def keep_first_routing(module, arguments):
        return (arguments[0], *routings.setdefault(module, arguments[1:]))

    for module in model.modules():
        if hasattr(module, "gate_up_proj"):
            module.register_forward_pre_hook(keep_first_routing)
    want = models.logits(model)
    assert quantize(model) is model
    assert relative_error(models.logits(model), want) < 0.05
    left = {path.split(".")[-2] for path, value in model.named_parameters() if value.dim() > 1}
    assert left <= {"embed_tokens", "wte", "wpe", "gate"}
    assert model.lm_head.first_layer().team.runtime == "openmp"


@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v3"])
def test_routed_experts_run_on_moe(name, monkeypatch):
    model = quantize(models.small(name))
    calls = []
    original = ig.MoE._call

    def counted(*args):
        calls.append(args)
        return original(*args)

    monkeypatch.setattr(ig.MoE, "_call", counted)
    got = models.logits(model)[0]
    want = models.logits(models.small(name))[0]
    assert sum(relative_error(*token) > 0.05 for token in zip(got, want, strict=True)) <= 1
    experts = [module for module in model.modules() if isinstance(module, Int8Experts)]
    assert len(calls) == len(experts) > 0
    assert not experts[0](torch.ones(1, 192), torch.tensor([[8, 8]]), torch.ones(1, 2)).any()


@pytest.mark.parametrize(
    ("formula", "activation", "fused"),
    [
        (0, None, True),
        (0, nn.GELU(), True),
        (1, None, True),
        (0, nn.ReLU(), False),
        *((n, None, False) for n in range(2, 6)),
    ],
)
def test_only_a_plain_gated_mlp_is_fused(formula, activation, fused):
    module = Gated(formula, activation).eval()
    want = module(X).detach()
    assert relative_error(quantize(module)(X), want) < 0.02
    assert ("forward" in vars(module)) == fused
    assert not (module.training)


def test_hooks_attributes_and_references_stay():
    module = Gated()
    seen = []
    first = module.a
    module.a.note = "mine"
    with module.a.register_forward_hook(lambda *args: seen.append("before")):
        quantize(module)(X)
    with module.c.register_forward_pre_hook(lambda *args: seen.append("after")):
        module(X)
    assert seen == ["before", "after"]
    assert module.a is first
    assert isinstance(first, nn.Linear)
    assert first.note == "mine"
    assert first.in_features == 40
    module.c = nn.Identity()
    assert module(X).shape == (3, 50)


def test_the_weight_reads_as_floats_and_refuses_writes():
    layer = nn.Linear(40, 24)
    before = layer.weight.detach().clone()
    weight = quantize(layer).weight
    assert weight.shape == (24, 40)
    assert weight.dtype == torch.float32
    assert weight.device.type == "cpu"
    assert relative_error(weight.detach().numpy(), before) < 0.01
    assert relative_error(nn.functional.linear(X, weight, layer.bias), layer(X)) < 1e-3
    assert torch.equal(weight[2:5, 1], weight.clone()[2:5, 1])
    for write in (
        lambda: weight.data.zero_(),
        lambda: weight[:4].zero_(),
        lambda: weight.__setitem__(0, 1),
        lambda: setattr(weight, "data", before),
    ):
        with pytest.raises(RuntimeError, match="cannot be changed in place"):
            write()
    layer.weight = nn.Parameter(torch.zeros(24, 40))
    layer.bias = nn.Parameter(torch.ones(24))
    assert (layer(X) == 1).all()
    assert layer.bfloat16().weight.dtype == layer(X.bfloat16()).dtype == torch.bfloat16


VIEWS = {
    "t": lambda weight: weight.t(),
    "T": lambda weight: weight.T[1],
    "view": lambda weight: weight.view(-1),
    "reshape": lambda weight: weight.reshape(2, 12, 40),
    "chunk": lambda weight: weight.chunk(3)[1],
    "unbind": lambda weight: weight.unbind(1)[7],
    "narrow": lambda weight: weight.narrow(1, 3, 5).unsqueeze(0),
    "diagonal": lambda weight: weight.diagonal(),
    "same": lambda weight: weight.contiguous().float(),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_of_the_weight_refuses_writes_too(view, mode):
    layer = quantize(nn.Linear(40, 24))
    with mode():
        assert torch.equal(view(layer.weight), view(layer.weight.clone()))
        for write in (torch.Tensor.zero_, lambda part: torch._foreach_zero_([part])):
            with pytest.raises(RuntimeError, match="cannot be changed in place"):
                write(view(layer.weight))
        with pytest.raises(ValueError, match="read-only"):
            view(layer.weight).numpy()[...] = 0
        assert not layer.weight.t().reshape(-1).zero_().any()  # a copy is the caller's


def test_the_modules_own_ways_to_its_parameters():
    layer = quantize(nn.Linear(40, 24, bias=False))
    twin = copy.copy(layer)
    before = layer(X)
    assert layer.get_parameter("weight").shape == (24, 40)
    layer.weight = nn.Parameter(torch.zeros(24, 40))
    assert twin.weight.any()
    assert torch.equal(twin(X), before)
    layer.register_parameter("bias", nn.Parameter(torch.ones(24)))
    assert (layer(X) == 1).all()
    del layer.bias
    assert (layer(X) == 0).all()


def test_a_cpu_quota_bounds_torchs_threads(monkeypatch):
    topology = replace(_quantize.allowed_topology(), quota=2.5)
    monkeypatch.setattr(_quantize, "allowed_topology", lambda: topology)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    assert len(quantize(nn.Linear(40, 24)).first_layer().team.cpus) == 2


@pytest.mark.parametrize("part", ["a", "c"])
def test_a_write_into_a_bias_counts(part):
    floats = Gated()
    model = quantize(copy.deepcopy(floats))
    model(X)
    for each in (floats, model):
        getattr(each, part).bias.data.add_(3)
    want = quantize(floats)(X)
    assert torch.equal(copy.deepcopy(model)(X), want)
    getattr(model, part).bias.mul_(0)
    assert not torch.equal(model(X), want)
    getattr(model, part).bias.copy_(getattr(floats, part).bias)
    assert torch.equal(model(X), want)


@pytest.mark.parametrize("name", ["tied", "gpt2", "llama"])
def test_the_vocabulary_can_grow(name):
    model = quantize(models.small(name))
    before = models.logits(model)
    model.resize_token_embeddings(310, mean_resizing=False)
    after = models.logits(model)
    assert after.shape[-1] == 310
    assert relative_error(after[..., :300], before) < 1e-3


def test_a_weight_and_then_its_bias_may_change_size():
    layer = quantize(nn.Linear(40, 24))
    layer.weight = nn.Parameter(torch.zeros(7, 40))
    with pytest.raises(ValueError, match=r"bias must have shape \[7\]"):
        layer(X)
    layer.bias = nn.Parameter(torch.ones(7))
    assert torch.equal(layer(X), torch.ones(3, 7))


def test_converting_twice_cannot_change_the_activations():
    with pytest.raises(ValueError, match="int8 already"):
        quantize(quantize(Gated()), activations="int8")


def test_dtype_by_name(tmp_path):
    models.small("tied").save_pretrained(tmp_path)
    assert [from_pretrained(tmp_path, dtype=name).dtype for name in ("auto", "bfloat16")] == [
        torch.float32,
        torch.bfloat16,
    ]
    with pytest.raises(TypeError, match="dtype must be"):
        from_pretrained(tmp_path, dtype="nn")


def test_torchs_own_transformer_layer():
    layer = nn.TransformerEncoderLayer(40, 4, 64, batch_first=True).eval()
    with torch.no_grad():
        want = layer(X[None])
        with pytest.warns(RuntimeWarning, match=r"left as floats: self_attn\.out_proj \(it is a subclass"):
            assert relative_error(quantize(layer)(X[None]), want) < 0.01


@pytest.mark.parametrize("name", ["tied", "gpt2", "deepseek_v3"])
def test_state_dicts_copies_and_saves(name, tmp_path):
    model = quantize(models.small(name))
    want = models.logits(model)
    state = model.state_dict()
    assert state.keys() == models.small(name).state_dict().keys()
    other = quantize(models.small(name, 1))
    from_floats = quantize(models.small(name, 2))
    as_floats = models.small(name, 3)
    other.load_state_dict(state)
    from_floats.load_state_dict(models.small(name).state_dict())
    as_floats.load_state_dict(state)
    buffer = io.BytesIO()
    torch.save(model, buffer)
    model.save_pretrained(tmp_path)
    twins = [
        other,
        from_floats,
        copy.deepcopy(model),
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=False),
    ]
    del model
    for twin in (*twins, from_pretrained(tmp_path)):
        assert_same_bits(models.logits(twin), want)
    for floats in (as_floats, transformers.AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert relative_error(models.logits(floats), want) < 0.01


def test_a_state_dict_keeps_imported_weights_exact(tmp_path):
    models.FORMATS["int8"][0](None, tmp_path)
    model = from_pretrained(tmp_path)
    other = quantize(models.small("llama", 1))
    other.load_state_dict(model.state_dict())
    assert_same_bits(models.logits(other), models.logits(model))
    state = model.state_dict()
    models.small("llama", 1).load_state_dict(state)
    name = "model.layers.0.mlp.up_proj.weight"
    state[name] *= 4
    other.load_state_dict(state)
    assert relative_error(other.state_dict()[name], state[name]) < 0.01


def test_a_tied_head_follows_its_embedding():
    model = quantize(models.small("tied", 1))
    floats = models.small("tied")
    model.load_state_dict(
        {name: value for name, value in floats.state_dict().items() if name != "lm_head.weight"}, strict=False
    )
    assert_same_bits(models.logits(model), models.logits(quantize(floats)))


def test_parts_that_differ_or_are_wrapped_run_apart():
    mixed = quantize(quantize(Gated(), skip="c", activations="int8"))
    wrapped = quantize(Gated())
    wrapped.c.forward = torch.zeros_like
    assert "forward" not in vars(mixed)
    assert mixed(X).shape == (3, 40)
    assert not (wrapped(X).any())


def test_skip():
    model = quantize(models.small("llama"), skip=["lm_head", "layers.0", "o_proj"])
    converted = {
        name.removeprefix("model.layers.")
        for name, module in model.named_modules()
        if isinstance(module, Int8Linear)
    }
    assert converted == {f"1.self_attn.{name}_proj" for name in "qkv"} | {
        f"1.mlp.{name}_proj" for name in ("gate", "up", "down")
    }


def test_a_mistake_changes_nothing():
    module = Gated()
    with pytest.raises(ValueError, match="none is called 'head'"):
        quantize(module, skip=["head"])
    module.c.weight.data[3, 3] = torch.nan
    with pytest.raises(ValueError, match=r"c\.weight must be finite"):
        quantize(module)
    assert type(module.a) is nn.Linear


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_backward_pass_is_a_clear_error(backend):
    module = quantize(Gated())
    x = X.clone().requires_grad_()
    y = (torch.compile(module, backend=backend, fullgraph=True) if backend else module)(x)
    with pytest.raises(RuntimeError, match="no backward pass"):
        (y + x).sum().backward()


@pytest.mark.thorough
def test_torch_compile():
    module = quantize(nn.Sequential(Gated(), nn.ReLU(), nn.Linear(40, 7)))
    compiled = torch.compile(module, fullgraph=True)
    with torch.no_grad():
        for x in (X, X[:2]):
            assert torch.equal(compiled(x), module(x))
    model = quantize(models.small("deepseek_v3"))
    assert_same_bits(models.logits(torch.compile(model, backend="aot_eager")), models.logits(model))
