"""intelgemm against the libraries that install from PyPI, on cold weights: peers.py [SHAPE...]

    pip install torch onnx onnxruntime openvino zentorch    # any that are missing are left out

Each runs in a process of its own, which is stopped between its turns so that its threads cannot
spin through ours. A peer whose result is more than 3% from the float product is named and left out.
"""

import contextlib
import os
import sys
from functools import partial
from statistics import median

import numpy as np

import intelgemm as ig
from intelgemm._bench import rival, timing
from intelgemm._bench.shapes import HEADLINE, SHORT, parse_shape
from intelgemm._layers.options import LayerOptions
from intelgemm._machine.cpu import this_cpu

# Without VNNI, the peers' 8-bit kernels saturate, so they are given their 7-bit or widening modes.
SATURATES = "vnni" not in ig.isas()
SETUP = {
    "OMP_PROC_BIND": "true",
    "OMP_WAIT_POLICY": "active",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    "OPENBLAS_NUM_THREADS": "1",
}
NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "CI": "true"}
TOLERANCE = 0.03


def as_unsigned(q):
    """The same weights, with a zero point of 128."""
    return q.view(np.uint8) ^ 128


# Each peer takes the matrices and x, and returns calls that together multiply by every matrix once.
def fbgemm(matrices, x):
    import torch

    def packed(q, scale):
        scales = torch.tensor(scale).double()
        zero_points = torch.zeros(len(q), dtype=torch.long)
        weight = torch._make_per_channel_quantized_tensor(torch.tensor(q), scales, zero_points, 0)
        return torch.ops.quantized.linear_prepack(weight, None)

    multiply = torch.ops.quantized.linear_dynamic.default
    return [partial(multiply, torch.tensor(x), packed(q, scale), SATURATES) for q, scale in matrices]


def zentorch(matrices, x):
    import torch
    import zentorch  # noqa: F401

    multiply = torch.ops.zentorch.zentorch_dynamic_qlinear.default
    rows = torch.tensor(x).bfloat16()
    return [partial(multiply, rows, torch.tensor(q), torch.tensor(scale)) for q, scale in matrices]


def onnxruntime(matrices, x):
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    zero_point = np.array(128, np.uint8) if SATURATES else np.array(0, np.int8)
    constants = [numpy_helper.from_array(zero_point, "zero")]
    nodes = []
    outputs = []
    for index, (q, scale) in enumerate(matrices):
        stored = as_unsigned(q.T) if SATURATES else q.T
        constants.append(numpy_helper.from_array(stored, f"w{index}"))
        constants.append(numpy_helper.from_array(scale, f"s{index}"))
        inputs = ["x", f"w{index}", f"s{index}", "zero"]
        nodes.append(helper.make_node("DynamicQuantizeMatMul", inputs, [f"y{index}"], domain="com.microsoft"))
        outputs.append(helper.make_tensor_value_info(f"y{index}", TensorProto.FLOAT, None))
    rows = helper.make_tensor_value_info("x", TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "all", [rows], outputs, constants)
    versions = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=versions, ir_version=10)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    last_output = [outputs[-1].name]
    return [lambda: session.run(last_output, {"x": x})[0]]


def openvino(matrices, x):
    import openvino
    from openvino import opset13 as ops

    rows = ops.parameter(x.shape, np.float32)
    products = []
    for q, scale in matrices:
        stored = ops.convert(ops.constant(as_unsigned(q)), np.float32)
        zero_point = ops.convert(ops.constant(np.uint8(128)), np.float32)
        weight = ops.multiply(ops.subtract(stored, zero_point), ops.constant(scale[:, None]))
        products.append(ops.matmul(rows, weight, transpose_a=False, transpose_b=True))
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": "32",
    }
    model = openvino.Core().compile_model(openvino.Model([ops.concat(products, 0)], [rows]), "CPU", settings)
    request = model.create_infer_request()
    return [lambda: request.infer([x], share_inputs=True, share_outputs=True)[0][-len(x) :]]


PEERS = {each.__name__: each for each in (fbgemm, zentorch, onnxruntime, openvino)}


def require_right(result, x, q, scale):
    if hasattr(result, "float"):  # a torch tensor, which may be bfloat16
        result = result.float()
    wanted = x @ q.T * scale
    error = np.linalg.norm(np.asarray(result) - wanted) / np.linalg.norm(wanted)
    if not error < TOLERANCE:  # so that NaN fails too
        sys.exit(f"wrong result, by {error:.0%}")


def serve(peer, shape, count):
    """What a peer's process runs. A turn gives the microseconds for one matrix."""
    matrices = list(timing.random_weights(shape.ic, shape.oc, count))
    x = timing.random_rows(shape.mb, shape.ic).astype(np.float32)
    calls = PEERS[peer](matrices, x)
    results = [call() for call in calls]
    require_right(results[-1], x, *matrices[-1])
    timer = timing.warmed(timing.call_timer([lambda _, call=call: call() for call in calls], x))
    rival.serve(lambda _: timer() * len(calls) / count)


@contextlib.contextmanager
def peer_timer(peer, shape, count):
    command = [sys.executable, __file__, "--serve", peer, str(shape), str(count)]
    with rival.process(peer, command, os.environ | SETUP | NO_TELEMETRY) as turn:
        turn("")  # it loads now, and not during the race
        yield partial(turn, "")


def race(peer, shape, count, ours):
    """The outcome in words."""
    try:
        with peer_timer(peer, shape, count) as theirs:
            us = timing.alternate({peer: theirs, "ours": ours}, seconds=2.0)
    except OSError as why:
        return f"left out: {why}"
    lead = timing.ratio(us[peer], us["ours"]).median
    return f"{median(us[peer]):8.1f} us; intelgemm is {lead:.2f} times as fast"


def main(names):
    print(f"{this_cpu()}, {ig.isas()[0]}")
    for shape in map(parse_shape, names) if names else HEADLINE + SHORT:
        layers = timing.cold_layers(shape.ic, shape.oc, LayerOptions(ig.Team()))
        ours = timing.warmed(timing.call_timer(layers, timing.random_rows(shape.mb, shape.ic)))
        for peer in PEERS:
            print(f"{shape!s:18}{peer:12}{race(peer, shape, len(layers), ours)}", flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--serve", peer, shape, count]:
            serve(peer, parse_shape(shape), int(count))
        case names:
            main(names)
