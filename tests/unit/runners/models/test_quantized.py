"""Our rule for quantized weights against values worked out by hand, and the checkpoints that it refuses."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from runners.errors import UsageError
from runners.models.quantized.formats import scaled_weights, unread_format
from runners.models.quantized.reading import Dequantized

BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [2, 3]}
MXFP4 = {"quant_method": "mxfp4"}
MATRIX = torch.tensor([[1, 1, 1, 1], [1, 1, -1.5, 1], [448, 1, 1, 2**-9]]).to(torch.float8_e4m3fn)
SCALES = torch.tensor([[2.0, 3.0], [5.0, 7.0]])
PACKED = torch.zeros(2, 3, 2, 16, dtype=torch.uint8)


def read(folder, quantization, *shards):
    (folder / "config.json").write_text(json.dumps({"quantization_config": quantization}))
    files = [folder / f"shard{number}.safetensors" for number in range(len(shards))]
    for tensors, file in zip(shards, files, strict=True):
        save_file(tensors, file)
    (weight,) = scaled_weights(folder, files)
    return Dequantized(weight, lambda path: safe_open(path, "pt"))


def test_ragged_blocks_take_their_own_scales_from_another_shard(tmp_path):
    weight = read(tmp_path, BLOCK_FP8, {"a.weight": MATRIX}, {"a.weight_scale_inv": SCALES})
    expected = torch.tensor([[2, 2, 2, 3], [2, 2, -3, 3], [2240, 5, 5, 7 / 512]])
    assert weight[:].equal(expected)
    assert weight[1:3, 2:4].equal(expected[1:, 2:])


def test_mxfp4_has_the_low_half_of_a_byte_first_and_is_stored_transposed(tmp_path):
    packed, exponents = PACKED.clone(), torch.full((2, 3, 2), 127, dtype=torch.uint8)
    packed[1, 2, 1, 4], exponents[1, 2, 1] = 0xF3, 125  # 1.5 and -6, over 4
    weight = read(tmp_path, MXFP4, {"up_blocks": packed, "up_scales": exponents})
    expected = torch.zeros(2, 64, 3)
    expected[1, 40:42, 2] = torch.tensor([0.375, -1.5])
    assert weight[:].equal(expected)
    assert weight[1:2, 41:50, 1:3].equal(expected[1:, 41:50, 1:])


@pytest.mark.parametrize(
    ("quantization", "tensors", "message"),
    [
        (BLOCK_FP8, {"a.weight": MATRIX}, "has a.weight without its scales, a.weight_scale_inv"),
        (MXFP4, {"up_blocks": PACKED}, "has up_blocks without its scales, up_scales"),
        (
            BLOCK_FP8,
            {"a": MATRIX, "a_scale_inv": SCALES[:1]},
            r"shape \(1, 2\), but its blocks need \(2, 2\)",
        ),
        (BLOCK_FP8, {"a": MATRIX, "a_scale_inv": SCALES.byte()}, "is U8, but must be F32"),
        (BLOCK_FP8, {"a": MATRIX.bfloat16(), "a_scale_inv": SCALES}, "is no fp8 matrix"),
        (None, {"a": MATRIX, "a_scale_inv": SCALES}, "config.json has no quantization_config"),
    ],
)
def test_a_weight_that_cannot_be_dequantized_is_refused_by_its_file(tmp_path, quantization, tensors, message):
    with pytest.raises(UsageError, match=message) as raised:
        read(tmp_path, quantization, tensors)
    assert "shard0.safetensors" in str(raised.value)


@pytest.mark.parametrize(
    ("quantization", "named"),
    [
        ({"quant_method": "gptq"}, "gptq"),
        ({"quant_method": "fp8", "weight_block_size": None}, "no weight_block_size"),
        (BLOCK_FP8 | {"expert_dtype": "fp4"}, "experts in fp4"),
        ({"load_in_4bit": True}, "unnamed"),
    ],
)
def test_other_formats_are_named(quantization, named):
    assert named in unread_format(quantization)
