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


# Each takes the matrices and x, and returns calls that together multiply by every matrix once.
def fbgemm(matrices, x):
    import torch

    def packed(q, scale):
        scales, zeros = torch.tensor(scale).double(), torch.zeros(len(q), dtype=torch.long)
        return torch.ops.quantized.linear_prepack(
            torch._make_per_channel_quantized_tensor(torch.tensor(q), scales, zeros, 0), None
        )

    return [
        partial(torch.ops.quantized.linear_dynamic.default, torch.tensor(x), packed(*each), SATURATES)
        for each in matrices
    ]


def zentorch(matrices, x):
    import torch
    import zentorch  # noqa: F401

    multiply, rows = torch.ops.zentorch.zentorch_dynamic_qlinear.default, torch.tensor(x).bfloat16()
    return [partial(multiply, rows, torch.tensor(q), torch.tensor(scale)) for q, scale in matrices]


def onnxruntime(matrices, x):
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    nodes, constants = (
        [],
        [numpy_helper.from_array(np.array(128, np.uint8) if SATURATES else np.array(0, np.int8), "zero")],
    )
    for index, (q, scale) in enumerate(matrices):
        stored = q.T.view(np.uint8) ^ 128 if SATURATES else q.T
        constants += [
            numpy_helper.from_array(stored, f"w{index}"),
            numpy_helper.from_array(scale, f"s{index}"),
        ]
        inputs = ["x", f"w{index}", f"s{index}", "zero"]
        nodes.append(helper.make_node("DynamicQuantizeMatMul", inputs, [f"y{index}"], domain="com.microsoft"))
    ends = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
        for name in ["x", *(node.output[0] for node in nodes)]
    ]
    versions = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(
        helper.make_graph(nodes, "all", ends[:1], ends[1:], constants), opset_imports=versions, ir_version=10
    )
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return [partial(lambda feed: session.run([ends[-1].name], feed)[0], {"x": x})]


def openvino(matrices, x):
    import openvino
    from openvino import opset13 as ops

    rows, products = ops.parameter(x.shape, np.float32), []
    for q, scale in matrices:
        stored, zero = (
            ops.convert(ops.constant(value), np.float32) for value in (q.view(np.uint8) ^ 128, np.uint8(128))
        )
        products.append(
            ops.matmul(
                rows, ops.multiply(ops.subtract(stored, zero), ops.constant(scale[:, None])), False, True
            )
        )
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": "32",
    }
    model = openvino.Core().compile_model(openvino.Model([ops.concat(products, 0)], [rows]), "CPU", settings)
    request = model.create_infer_request()
    return [lambda: request.infer([x], share_inputs=True, share_outputs=True)[0][-len(x) :]]


PEERS = {each.__name__: each for each in (fbgemm, zentorch, onnxruntime, openvino)}


def serve(peer, shape, count):
    mb, ic, oc = parse_shape(shape)
    matrices, x = (
        list(timing.random_weights(ic, oc, int(count))),
        timing.random_rows(mb, ic).astype(np.float32),
    )
    calls = PEERS[peer](matrices, x)
    *_, got = (call() for call in calls)
    got, want = (
        np.asarray(got.float() if hasattr(got, "float") else got),
        x @ matrices[-1][0].T * matrices[-1][1],
    )
    if not (error := np.linalg.norm(got - want) / np.linalg.norm(want)) < 0.03:
        sys.exit(f"wrong result, by {error:.0%}")
    timer = timing.warmed(timing.call_timer([lambda _, call=call: call() for call in calls], x))
    rival.serve(lambda _: timer() * len(calls) / int(count))


@contextlib.contextmanager
def turns(peer, shape, count):
    command = [sys.executable, __file__, "--serve", peer, str(shape), str(count)]
    with rival.process(peer, command, os.environ | SETUP | NO_TELEMETRY) as turn:
        turn("")
        yield partial(turn, "")


def main(names):
    print(f"{this_cpu()}, {ig.isas()[0]}")
    for shape in map(parse_shape, names) if names else HEADLINE + SHORT:
        layers = timing.cold_layers(shape.ic, shape.oc, LayerOptions(ig.Team()))
        ours = timing.warmed(timing.call_timer(layers, timing.random_rows(shape.mb, shape.ic)))
        for peer in PEERS:
            try:
                with turns(peer, shape, len(layers)) as theirs:
                    us = timing.alternate({peer: theirs, "ours": ours}, 2.0)
                outcome = (
                    f"{median(us[peer]):8.1f} us; intelgemm is "
                    f"{timing.ratio(us[peer], us['ours'])[0]:.2f} times as fast"
                )
            except OSError as why:
                outcome = f"left out: {why}"
            print(f"{shape!s:18}{peer:12}{outcome}", flush=True)


if __name__ == "__main__":
    serve(*sys.argv[2:]) if sys.argv[1:2] == ["--serve"] else main(sys.argv[1:])
