"""Which operations fold into their neighbours, and that the others give the right values on their own."""

import networks
import numpy as np
import pytest
from networks import CONFIG, LATENT, all_logits, tokens
from reference import relative_error

from intelgemm._graph.attention import attend
from intelgemm._graph.rotary import read_rotary
from intelgemm._graph.settings import Settings
from intelgemm._graph.steps import linear
from intelgemm._graph.values import Operation, join, rms_norm, rope
from intelgemm._models.registry import declare

TEXT = tokens(70)
HIDDEN = 48


def kinds(config):
    return [step.kind for step in declare(Settings("a test", config)).steps]


def test_the_usual_layers_need_no_elementwise_step():
    start, dense = ["embedding"] * 2, ["q, k, v", "attention", "o", "MLP"]
    latent = ["q, kv_a", "kv_b", "attention", "kv_b", "o"]
    assert kinds(CONFIG) == [*start, *dense, *dense, "head"]
    assert kinds(LATENT) == [*start, *latent, "MLP", *latent, "experts", "head"]


def test_all_the_layers_use_the_same_buffers():
    def widths(layers):
        return declare(Settings("a test", CONFIG | {"num_hidden_layers": layers})).wiring.buffer_widths

    assert widths(40) == widths(1)


def soft_cap(x, cap):
    return Operation("soft_cap", x, number=cap)


class InNumPy:
    """The same functions on arrays [tokens, heads, size]."""

    def __init__(self, tensors):
        self.tensors = {name: values.astype(np.float64) for name, values in tensors.items()}

    def linear(self, x, name, width):
        return (x.reshape(len(x), -1) @ self.tensors[f"{name}.weight"].T)[:, None]

    def norm(self, x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * self.tensors[f"{name}.weight"]

    def heads(self, x, count):
        return x.reshape(len(x), count, -1)

    def split(self, x, size):
        return x[..., :size], x[..., size:]

    def join(self, *pieces):
        return np.concatenate(pieces, -1)

    def soft_cap(self, x, cap):
        return cap * np.tanh(x / cap)

    def rope(self, x, size, first=0, interleaved=False):
        angles = np.arange(len(x))[:, None, None] * 10000 ** (-np.arange(0, size, 2) / size)
        before, turning, after = np.split(x, [first, first + size], -1)
        a, b = (turning[..., ::2], turning[..., 1::2]) if interleaved else np.split(turning, 2, -1)
        cos, sin = np.cos(angles), np.sin(angles)
        return self.join(before, a * cos - b * sin, b * cos + a * sin, after)

    def attend(self, q, k, v):
        k, v = (np.repeat(each, q.shape[1] // k.shape[1], 1) for each in (k, v))
        scores = np.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
        weights = np.tril(np.exp(scores - scores.max()))
        return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)


class Declaring:
    join, soft_cap, attend = map(staticmethod, (join, soft_cap, attend))

    def __init__(self, model):
        self.model = model

    def linear(self, x, name, width):
        return linear(x, self.model.root[name], width)

    def norm(self, x, name):
        return rms_norm(x, self.model.root[name], epsilon=1e-6)

    def heads(self, x, count):
        return x.in_heads(count)

    def split(self, x, size):
        return x.split(size)

    def rope(self, x, size, **options):
        return rope(x, read_rotary(self.model, size, context=100), **options)


def attention(f, x, name="a", keys=2, size=20, turn=None):
    q, k, v = (
        f.heads(f.linear(x, f"{name}.{part}", heads * width), heads)
        for part, heads, width in (("q", 4, size), ("k", keys, size), ("v", keys, 12))
    )
    q, k = (turn(q, "q"), turn(k, "k")) if turn else (q, k)
    return x + f.linear(f.attend(q, k, v), f"{name}.o", HIDDEN)


def partial_rope(f, x):
    return attention(f, x, turn=lambda head, name: f.rope(f.norm(head, name), 8))


def a_norm_before_rope_of_neighbours(f, x):
    return attention(f, x, turn=lambda head, name: f.rope(f.norm(head, name), 8, first=6, interleaved=True))


def layers_with_other_heads(f, x):
    return attention(f, attention(f, attention(f, x, "a", 4, 40), "b", 1, 6), "c", 2, 18)


def a_matrix_of_the_residual_itself(f, x):
    return x + f.linear(x, "a", HIDDEN)


def a_residual_that_is_needed_later(f, x):
    y = x + f.linear(f.linear(x, "a", 30), "b", HIDDEN)
    return f.linear(y, "c", HIDDEN) + x


def a_result_that_is_needed_later(f, x):
    y = f.linear(f.linear(x, "a", 30), "b", HIDDEN)
    return f.linear(x + y, "c", HIDDEN) * 0.5 + y


def a_value_added_to_itself(f, x):
    y = f.linear(x, "a", HIDDEN)
    return y + y


def parts_of_heads(f, x):
    first, rest = f.split(f.heads(f.linear(x, "a", 60), 4), 5)
    swapped = f.join(f.soft_cap(rest, 0.3), f.rope(f.norm(first, "n"), 4))
    return f.linear(swapped, "b", HIDDEN) + f.linear(first, "c", HIDDEN)


def parts_of_a_row(f, x):
    first, rest = f.split(f.linear(x, "a", 10 + HIDDEN), 10)
    return rest + f.linear(f.norm(first, "n"), "b", HIDDEN)


BODIES = [
    *(
        partial_rope,
        a_norm_before_rope_of_neighbours,
        layers_with_other_heads,
        parts_of_heads,
        parts_of_a_row,
    ),
    *(a_matrix_of_the_residual_itself, a_residual_that_is_needed_later, a_result_that_is_needed_later),
    a_value_added_to_itself,
]


@pytest.mark.parametrize("body", BODIES)
def test_any_flow_of_values(body, tmp_path, monkeypatch):
    def architecture(model):
        x = body(Declaring(model), model.embed(model.root.embedding) * 7)
        return soft_cap(model.head(x, model.root.head), 3.0)

    networks.register(monkeypatch, "made up", architecture)
    config = {"model_type": "made up", "hidden_size": HIDDEN, "num_hidden_layers": 1}
    config |= {"vocab_size": CONFIG["vocab_size"], "max_position_embeddings": 100}
    tensors = {name: networks.exact_in_int8(values) for name, values in networks.tensors_of(config).items()}
    f = InNumPy(tensors)
    x = body(f, f.tensors["embedding.weight"][TEXT, None] * 7)
    wanted = f.soft_cap(f.linear(x, "head", 0)[:, 0], 3.0)
    got = all_logits(
        networks.load(networks.write(tmp_path, config, tensors), 3, activations="int8x2"),
        TEXT,
        [1, 2, 60, 61, 64, 65],
    )
    assert max(map(relative_error, got, wanted)) < 0.002


def test_an_architecture_must_end_with_its_head(monkeypatch):
    networks.register(monkeypatch, "qwen3", lambda model: model.embed(model.root.embedding))
    with pytest.raises(ValueError, match="must return the result of `head`"):
        kinds(CONFIG)
