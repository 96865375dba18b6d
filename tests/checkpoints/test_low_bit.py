"""Checkpoints of few bits load without being quantized again."""

import json
import pickle

import gguf
import models
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from helpers import command
from reference import F32, assert_same_bits, random_rows, relative_error
from safetensors.numpy import load_file, save_file

import intelgemm as ig
import intelgemm.torch
from intelgemm import _core
from intelgemm._files.gguf import WIDENED_TYPES
from intelgemm._models.opening import open_checkpoint

OC, IC = 48, 512
UP = "model.layers.0.mlp.up_proj"
# Where a block's float16 fields are. All its other bytes may hold anything.
HALVES = {
    "Q4_0": [0],
    "Q4_1": [0, 2],
    "Q5_0": [0],
    "Q5_1": [0, 2],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
    "MXFP4": [],
    "Q2_K": [80, 82],
    "Q3_K": [108],
    "IQ4_NL": [0],
    "IQ4_XS": [0],
}
WIDENED_HALVES = {"TQ1_0": [52], "TQ2_0": [64], "IQ1_M": [], "NVFP4": []}


def check(layer, wanted, stored_bytes):
    x = random_rows(3, layer.ic, F32)
    assert relative_error(layer.to_float(), wanted) < 3e-4
    assert relative_error(layer(x), x @ wanted.T) < 5e-4
    assert layer.nbytes <= stored_bytes * {2: 1.56, 3: 1.2, 5: 1.3, 6: 1.3}.get(layer.bits, 1.15)


def random_blocks(kind):
    rng, (weights, size) = np.random.default_rng(0), gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = rng.integers(0, 256, (OC, IC // weights, size), np.uint8)
    for at in (HALVES | WIDENED_HALVES).get(kind, [0]):
        blocks[..., at : at + 2] = (
            (rng.standard_normal((OC, IC // weights, 1)) / 50).astype(np.float16).view(np.uint8)
        )
    if kind == "MXFP4":
        blocks[..., 0] = 120 + blocks[..., 0] % 6
    if kind == "IQ1_M":  # its float16 is spread over the top nibbles of its last four words
        blocks[..., -1] = blocks[..., -1] & 15 | 0x20
    return blocks.reshape(OC, -1)


def write_gguf(path, **kinds):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_head_count(2)
    for name, kind in kinds.items():
        writer.add_tensor(
            f"blk.0.{name}.weight", random_blocks(kind), raw_dtype=gguf.GGMLQuantizationType[kind]
        )
    for step in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        step()
    return path


@pytest.mark.parametrize("kind", [*HALVES, "Q8_0"])
def test_gguf(kind, tmp_path):
    layers = ig.load(
        write_gguf(tmp_path / "m.gguf", ffn_up=kind, attn_q=kind, ffn_down="Q4_0"), activations="int8x2"
    )
    wanted = gguf.dequantize(random_blocks(kind), gguf.GGMLQuantizationType[kind])
    check(layers[UP], wanted, random_blocks(kind).size)
    by_halves = wanted.reshape(2, -1, 2, IC).swapaxes(1, 2).reshape(OC, IC)
    check(layers["blk.0.attn_q"], by_halves, random_blocks(kind).size)
    assert not layers.requantized(UP)


@pytest.mark.parametrize("kind", WIDENED_TYPES)
def test_other_types_are_widened_with_one_warning(kind, tmp_path):
    layers = ig.load(write_gguf(tmp_path / "m.gguf", ffn_up=kind, ffn_gate=kind, ffn_down="Q4_0"))
    assert layers["blk.0.ffn_down"].bits == 4
    with pytest.warns(
        RuntimeWarning, match=f"{kind}, so 2 of its tensors are widened to 8 bits.*MB of memory"
    ) as caught:
        up, _ = layers[UP], layers["blk.0.ffn_gate"]
    assert len(caught) == 1
    assert (
        relative_error(up.to_float(), gguf.dequantize(random_blocks(kind), gguf.GGMLQuantizationType[kind]))
        < 0.02
    )


@pytest.mark.filterwarnings("ignore:.*widened")
@pytest.mark.parametrize("kind", _core.BLOCK_TYPES)
def test_every_type_decodes_as_in_the_gguf_package(kind, tmp_path):
    got = open_checkpoint(write_gguf(tmp_path / "m.gguf", ffn_up=kind)).weight(UP).dense()
    wanted = gguf.dequantize(random_blocks(kind), gguf.GGMLQuantizationType[kind])
    np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-6 * np.abs(wanted).max())


@pytest.mark.parametrize("writer", ["nvfp4", "mxfp4", "modelopt"])
def test_four_bit_floats_in_safetensors(tmp_path, writer):
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

    generator, size = torch.Generator().manual_seed(0), 32 if writer == "mxfp4" else 16
    packed = torch.randint(256, (OC, IC // 2), dtype=torch.uint8, generator=generator)
    exponents = torch.randint(120, 126, (OC, IC // size), dtype=torch.uint8, generator=generator)
    fp8, whole = (
        (torch.rand(exponents.shape, generator=generator) * 448).to(torch.float8_e4m3fn),
        torch.tensor([900.0]),
    )
    tensors = {
        "nvfp4": {
            "weight_packed": packed,
            "weight_scale": fp8,
            "weight_global_scale": whole,
            "input_global_scale": whole + 1,
        },
        "mxfp4": {"weight_packed": packed, "weight_scale": exponents},
        "modelopt": {
            "weight": packed,
            "weight_scale": fp8,
            "weight_scale_2": 1 / whole[0],
            "input_scale": whole + 1,
        },
    }[writer]
    safetensors.torch.save_file(
        {f"{UP}.{name}": each for name, each in tensors.items()}, tmp_path / "model.safetensors"
    )
    scheme = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 4, "group_size": size}}
    settings = {"quant_method": "compressed-tensors", "config_groups": {"all": scheme}}
    (tmp_path / "config.json").write_text(
        json.dumps({} if writer == "modelopt" else {"quantization_config": settings})
    )
    scales = 2.0 ** (exponents - 127.0) if writer == "mxfp4" else fp8.float() / whole
    wanted = unpack_fp4_from_uint8(packed, OC, IC, torch.float32) * scales.repeat_interleave(size, 1)
    layers = ig.load(tmp_path, activations="int8x2")
    check(layers[UP], wanted.numpy(), packed.numel() + exponents.numel())
    assert not layers.requantized(UP)


@pytest.mark.parametrize(
    ("kind", "options", "wanted"),
    [
        ("Q8_0", {}, (8, None, True)),
        ("Q8_0", {"group_size": 32}, (8, 32, False)),
        ("Q8_0", {"bits": 4}, (4, 32, True)),
        ("Q4_K", {"bits": 4}, (4, 32, False)),
        ("Q4_K", {"bits": 8}, (8, None, True)),
        ("Q6_K", {"group_size": 32}, (6, 16, False)),
    ],
)
def test_what_the_options_keep(tmp_path, kind, options, wanted):
    layers = ig.load(write_gguf(tmp_path / "m.gguf", ffn_up=kind), **options)
    assert (layers[UP].bits, layers[UP].group_size, layers.requantized(UP)) == wanted


def words(values, bits, order=None):
    """Packs the last axis."""
    shifts = np.argsort(order or range(32 // bits)) * bits
    return (values.reshape(len(values), -1, 32 // bits).astype(np.int64) << shifts).sum(-1).astype(np.uint32)


def write_gptq(folder, layout, bits=4, size=128, lowest_zero=1, scattered=False, **settings):
    rng = np.random.default_rng(0)
    codes, zeros = (
        rng.integers(0, 1 << bits, (IC, OC)),
        rng.integers(lowest_zero, 1 << bits, (IC // size, OC)),
    )
    scales, groups = (
        (rng.standard_normal(zeros.shape) / 50).astype(np.float16),
        np.arange(IC, dtype=np.int32) // size,
    )
    groups = rng.permutation(groups) if scattered else groups
    if layout == "gemm":
        order, settings = [0, 2, 4, 6, 1, 3, 5, 7], {"quant_method": "awq", "version": "GEMM"} | settings
        packed = {"qweight": words(codes, 4, order), "qzeros": words(zeros, 4, order)}
    else:
        ones, settings = (
            words(np.ones_like(zeros), bits),
            {"quant_method": "gptq", "checkpoint_format": layout} | settings,
        )
        packed = {
            "qweight": words(codes.T, bits).T,
            "qzeros": words(zeros, bits) - ones * (layout == "gptq"),
            "g_idx": groups,
        }
    tensors = {name: np.ascontiguousarray(values).view(np.int32) for name, values in packed.items()} | {
        "scales": scales
    }
    save_file({f"{UP}.{name}": values for name, values in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(
        json.dumps({"quantization_config": {"bits": bits, "group_size": size} | settings})
    )
    return ((codes - zeros[groups]) * scales[groups].astype(F32)).T, sum(
        each.nbytes for each in tensors.values()
    )


@pytest.mark.parametrize(
    "options",
    [
        {"layout": "gptq"},
        {"layout": "gptq", "lowest_zero": 0, "meta": {"quantizer": ["gptqmodel:2.0.0"]}},
        {"layout": "gptq_v2", "lowest_zero": 0, "size": 32},
        {"layout": "gptq_v2", "scattered": True},
        {"layout": "gptq", "size": IC},
        {"layout": "gptq", "bits": 8},
        {"layout": "gemm", "lowest_zero": 0},
    ],
    ids=str,
)
def test_gptq_and_awq(tmp_path, options):
    wanted, stored = write_gptq(tmp_path, **options)
    check(
        ig.load(tmp_path, activations="int8x2", group_size=128 if "bits" in options else None)[UP],
        wanted,
        stored,
    )


@pytest.mark.parametrize(
    ("packing", "layout"),
    [("auto_round", "gptq_v2"), ("auto_round:gptqmodel", "gptq_v2"), ("auto_round:auto_gptq", "gptq")],
)
@pytest.mark.parametrize("named", [UP, ".*up_proj"])
def test_auto_round_with_a_group_size_for_one_module(tmp_path, packing, layout, named):
    settings = {"quant_method": "auto-round", "packing_format": packing, "group_size": 128, "lr": 0.005}
    wanted, stored = write_gptq(
        tmp_path, layout, size=32, extra_config={named: {"group_size": 32}}, **settings
    )
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors[f"{UP}.g_idx"]
    save_file(tensors, tmp_path / "model.safetensors")
    check(ig.load(tmp_path, activations="int8x2")[UP], wanted, stored)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"layout": "gptq", "quant_method": "auto-round", "packing_format": "mlx"}, "packing_format 'mlx'"),
        ({"layout": "marlin"}, "marlin"),
        ({"layout": "gemm", "version": "gemv"}, "gemv"),
        ({"layout": "gptq", "bits": 2}, "2-bit"),
        ({"layout": "gptq", "lowest_zero": 0}, "ambiguous"),
        ({"layout": "gptq", "size": 16}, "groups of 16"),
    ],
    ids=str,
)
def test_other_layouts_are_refused_by_name(tmp_path, options, cause):
    write_gptq(tmp_path, **options)
    with pytest.raises(ValueError, match=cause):
        ig.load(tmp_path)[UP]


def decompressed(folder):
    config = transformers.CompressedTensorsConfig(run_compressed=False)
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, dtype=torch.float32
    )


@pytest.mark.parametrize("symmetric", [True, False])
def test_compressed_tensors_w4a16(tmp_path, symmetric):
    models.compressed("pack-quantized", num_bits=4, strategy="group", group_size=64, symmetric=symmetric)(
        None, tmp_path
    )
    theirs = decompressed(tmp_path)
    wanted = models.logits(theirs)
    check(
        ig.load(tmp_path, activations="int8x2")[UP],
        theirs.get_submodule(UP).weight.detach().numpy(),
        320 * 192 * 4.5 / 8,
    )
    assert relative_error(models.logits(intelgemm.torch.from_pretrained(tmp_path)), wanted) < 0.01
    net = ig.Decoder.load(tmp_path, activations="int8x2")
    assert relative_error(net(models.TOKENS[0], net.new_cache(), all_logits=True), wanted[0]) < 0.01


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_convert_writes_four_bits(tmp_path, name):
    models.small(name).save_pretrained(tmp_path / "floats")
    done = command("convert", tmp_path / "floats", out := tmp_path / "out", "--bits", 4)
    assert done.returncode == 0, done.stderr
    written, direct = ig.load(out), ig.load(tmp_path / "floats", bits=4)
    for module in (module for module in written if module.endswith("_proj")):
        assert_same_bits(written[module].to_float(), direct[module].to_float())
    assert (
        relative_error(models.logits(intelgemm.torch.from_pretrained(out)), models.logits(decompressed(out)))
        < 0.02
    )


def test_a_torch_model_keeps_its_groups():
    model = intelgemm.torch.quantize(models.small("llama"), bits=4)
    wanted = models.logits(model)
    model.load_state_dict(model.state_dict())
    assert_same_bits(models.logits(pickle.loads(pickle.dumps(model))), wanted)
    assert "bits=4, group_size=32" in repr(model)
    assert 0.03 < relative_error(wanted, models.logits(models.small("llama"))) < 0.3
