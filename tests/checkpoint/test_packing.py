"""Codes of every bit width, against Python's integers and the installed compressed-tensors."""

import pytest
import torch
from compressed_tensors.compressors import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import dequantize
from hypothesis import given
from hypothesis import strategies as st

from quantcheck._checkpoint.packing import pack_int32, unpack_int32
from quantcheck._checkpoint.stored import dequantized

WIDTHS, SEEDS = st.integers(2, 8), st.integers(0, 2**32 - 1)
SIZES = st.integers(2, 9).map(lambda groups: 32 * groups)


def random_codes(bits, shape, seed):
    return torch.randint(2**bits, shape, generator=torch.Generator().manual_seed(seed))


def by_hand(codes, bits, dim=1, *, padded=False):
    """Each row as one long integer, cut into words."""
    per_word, rows = 32 // bits, []
    for row in codes.movedim(dim, 1).tolist():
        starts = [
            32 * (index // per_word) + bits * (index % per_word) if padded else bits * index
            for index in range(len(row))
        ]
        number = sum(code << start for code, start in zip(row, starts, strict=True))
        rows.append([(number >> start) % 2**32 for start in range(0, starts[-1] + bits, 32)])
    return torch.tensor(rows).to(torch.int32).movedim(1, dim)


def by_the_library(codes, bits, dim):
    return pack_to_int32((codes - 2 ** (bits - 1)).to(torch.int8), bits, packed_dim=dim)


PACKERS = {
    "dense": by_hand,
    "padded": lambda codes, bits, dim: by_hand(codes, bits, dim, padded=True),
    "library": by_the_library,
}


@given(st.integers(1, 8), st.integers(1, 70), st.integers(0, 1), SEEDS)
def test_packing_is_dense_and_unpacking_reverses_it(bits, count, dim, seed):
    codes = random_codes(bits, (3, count), seed).movedim(1, dim)
    packed = pack_int32(codes, bits, dim)
    assert packed.equal(by_hand(codes, bits, dim))
    assert unpack_int32(packed, bits, dim).narrow(dim, 0, count).equal(codes.int())


@given(st.sampled_from([2, 4, 8]), SIZES, st.integers(0, 1), SEEDS)
def test_the_library_reads_what_is_packed(bits, count, dim, seed):
    codes = random_codes(bits, (count, 32), seed)
    signed = unpack_from_int32(pack_int32(codes, bits, dim), bits, codes.shape, packed_dim=dim)
    assert (signed.long() + 2 ** (bits - 1)).equal(codes)


@pytest.mark.parametrize("packer", PACKERS)
@given(bits=WIDTHS, inputs=SIZES, outputs=st.integers(2, 40), seed=SEEDS)
def test_compressed_tensors_of_any_bit_width_dequantize(packer, bits, inputs, outputs, seed):
    codes = random_codes(bits, (outputs, inputs), seed)
    zeros = random_codes(bits, (outputs, inputs // 32), seed + 1)
    scales = 1 + random_codes(3, zeros.shape, seed + 2).float()
    tensors = {"weight_packed": PACKERS[packer](codes, bits, 1), "weight_scale": scales}
    spread_scales, spread_zeros = scales.repeat_interleave(32, 1), zeros.repeat_interleave(32, 1)
    assert dequantized(tensors, codes.shape).equal((codes - 2 ** (bits - 1)) * spread_scales)
    tensors["weight_zero_point"] = PACKERS[packer](zeros, bits, 0)
    assert dequantized(tensors, codes.shape).equal((codes - spread_zeros) * spread_scales)


@given(st.sampled_from([2, 3, 4, 8]), SIZES, SEEDS)
def test_gptq_of_any_bit_width_dequantizes(bits, inputs, seed):
    codes = random_codes(bits, (inputs, 32), seed)
    zeros = random_codes(bits, (inputs // 32, 32), seed + 1).clamp(min=1)
    tensors = {
        "qweight": by_hand(codes, bits, 0),
        "qzeros": by_hand(zeros - 1, bits, 1),
        "scales": torch.full(zeros.shape, 0.5),
    }
    meant = (codes - zeros.repeat_interleave(32, 0)).T * 0.5
    assert dequantized(tensors, (32, inputs)).equal(meant)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("is_ordered", [True, False])
def test_groups_in_activation_order_are_dequantized_as_compressed_tensors_does(
    symmetric, is_ordered
):
    generator, (outputs, inputs), group = torch.Generator().manual_seed(0), (16, 128), 32
    codes = torch.randint(-8, 8, (outputs, inputs), generator=generator, dtype=torch.int8)
    scales = torch.rand(outputs, inputs // group, generator=generator) + 0.1
    zeros = None if symmetric else torch.randint(-3, 4, scales.shape, generator=generator).char()
    groups = torch.randperm(inputs, generator=generator) // group
    g_idx = (groups if is_ordered else torch.full_like(groups, -1)).int()
    args = QuantizationArgs(num_bits=4, group_size=group, symmetric=symmetric)
    expected = dequantize(codes, scales, zeros, args, g_idx=g_idx)

    tensors = {"weight": codes, "weight_scale": scales, "weight_g_idx": g_idx}
    if zeros is not None:
        tensors["weight_zero_point"] = zeros
    torch.testing.assert_close(dequantized(tensors, (outputs, inputs)), expected)
