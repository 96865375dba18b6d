"""The extension's own reader gives NumPy's bits, and stacked experts load as matrices."""

import json

import ml_dtypes
import numpy as np
import pytest
import reference as ref
from helpers import team
from reference import BF16, F32, assert_same_bits, random_rows
from safetensors.numpy import save_file

import intelgemm as ig

FP8 = [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]


def write(folder, tensors, block=None):
    from intelgemm._files import safetensors
    from intelgemm._files.tensors import DTYPES

    names = {dtype: name for name, dtype in DTYPES.items()}
    with (folder / "model.safetensors").open("wb") as file:
        offsets = safetensors.write_header(
            file, [safetensors.Entry(name, names[each.dtype], each.shape) for name, each in tensors.items()]
        )
        for name, each in tensors.items():
            file.seek(offsets[name])
            file.write(each.tobytes())
    (folder / "config.json").write_text(json.dumps({"quantization_config": {"weight_block_size": block}}))
    return ig.load(folder, team=team(3))


def check(layer, floats):
    q, _, scale = ref.quantize(floats)
    assert np.array_equal(layer.to_int8()[0], q)
    assert_same_bits(layer.to_int8()[1], scale)


def finite_fp8(shape, dtype):
    values = np.random.default_rng(0).integers(0, 256, shape, np.uint8).view(dtype)
    return np.where(np.isfinite(values.astype(F32)), values, dtype(0))


@pytest.mark.parametrize("dtype", [F32, BF16, np.float16])
def test_floats(isa, tmp_path, dtype):
    save_file({"a.weight": (weight := random_rows(301, 1100, dtype))}, tmp_path / "m.safetensors")
    check(ig.load(tmp_path, team=team(3))["a"], weight)


@pytest.mark.parametrize("dtype", FP8)
def test_fp8(isa, tmp_path, dtype):
    values, scales = finite_fp8((301, 1100), dtype), random_rows(3, 9, F32)
    layers = write(tmp_path, {"a.weight": values, "a.weight_scale_inv": scales}, [128, 128])
    check(layers["a"], values.astype(F32) * np.kron(scales, np.ones((128, 128), F32))[:301, :1100])


@pytest.mark.parametrize("dtype", FP8)
def test_every_fp8_value(tmp_path, dtype):
    for code in range(256):
        value = np.uint8([[code]]).view(dtype)
        layers = write(tmp_path, {"a.weight": value, "a.weight_scale": np.array(3, F32)})
        if np.isfinite(value.astype(F32)):
            check(layers["a"], value.astype(F32) * 3)
        else:
            with pytest.raises(ValueError, match="NaN or infinity in row 0"):
                layers["a"]


@pytest.mark.parametrize("kind", ["floats", "fp8 blocks", "fp8 by expert", "fp8 scalar", "int8"])
def test_stacked_experts(tmp_path, kind):
    tensors, meant = {}, {}
    for name, shape in (("gate_up_proj", (3, 80, 96)), ("down_proj", (3, 96, 40))):
        values = finite_fp8(shape, FP8[0])
        grid = {
            "fp8 blocks": (3, -(-shape[1] // 32), -(-shape[2] // 32)),
            "fp8 by expert": (3,),
            "fp8 scalar": (),
        }
        scale = np.random.default_rng(1).uniform(1, 2, grid.get(kind, (*shape[:2], 1))).astype(F32)
        spread = (
            scale.repeat(32, 1).repeat(32, 2)[:, : shape[1], : shape[2]] if kind == "fp8 blocks" else scale
        )
        values = values.view(np.int8) if kind == "int8" else values
        meant[name] = values.astype(F32) * (spread if spread.ndim == 3 else spread.reshape(-1, 1, 1))
        own = (
            {"": meant[name]}
            if kind == "floats"
            else {"": values, "_scale" + "_inv" * ("blocks" in kind): scale}
        )
        tensors |= {f"mlp.experts.{name}{part}": each for part, each in own.items()}
    layers = write(tmp_path, tensors, [32, 32])
    assert len(layers) == 9
    parts = {
        "gate": meant["gate_up_proj"][2, :40],
        "up": meant["gate_up_proj"][2, 40:],
        "down": meant["down_proj"][2],
    }
    for name, wanted in parts.items():
        layer = layers[f"mlp.experts.2.{name}_proj"]
        assert_same_bits(layer.to_float(), wanted) if kind == "int8" else check(layer, wanted)
