"""Integer codes that are stored several to an int32, lowest bits first.

Codes of 3, 5, 6 and 7 bits don't fill a word, and have two layouts. GPTQ, vLLM and
compressed-tensors 0.20 pack densely, so a code may span two words. compressed-tensors 0.17 pads
each word instead. A release of the library reads only its own layout, and the installed one need
not be the one that wrote the checkpoint, so both are read here.
"""

import torch
from torch import Tensor
from torch.nn import functional

AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]


def unpack_int32(packed: Tensor, bits: int, dim: int, *, padded: bool = False) -> Tensor:
    """Unpack as many unsigned codes as the int32 words along `dim` have room for."""
    words, mask = packed.movedim(dim, -1), 2**bits - 1
    if padded or 32 % bits == 0:
        shifts = bits * torch.arange(32 // bits, dtype=torch.int32)
        codes = ((words.unsqueeze(-1) >> shifts) & mask).flatten(-2)
    else:
        starts = bits * torch.arange(words.shape[-1] * 32 // bits)
        unsigned = functional.pad(words.long() & 0xFFFFFFFF, (0, 1))
        pairs = unsigned[..., :-1] | (unsigned[..., 1:] << 32)
        codes = ((pairs[..., starts // 32] >> (starts % 32)) & mask).int()
    return codes.movedim(-1, dim)


def pack_int32(codes: Tensor, bits: int, dim: int) -> Tensor:
    """Pack unsigned codes densely into int32 words along `dim`."""
    codes = codes.movedim(dim, -1).long()
    starts = bits * torch.arange(codes.shape[-1])
    # Each sum holds a word, and above it the bits that spill into the next.
    sums = codes.new_zeros(*codes.shape[:-1], _dense_words(len(starts), bits))
    sums.index_add_(-1, starts // 32, codes << (starts % 32))
    words = sums | functional.pad(sums[..., :-1] >> 32, (1, 0))
    return words.to(torch.int32).movedim(-1, dim)


def packing_of(packed: Tensor, inputs: int) -> tuple[int, bool]:
    """The bits of compressed-tensors' `weight_packed`, [outputs, words], and whether it is padded.

    Raises ValueError if no bit width gives that many words.
    """
    words = packed.shape[1]
    for bits in (7, 6, 5, 3):
        # Four padded 7-bit codes take a word, as four 8-bit ones do. Only the padding tells.
        per_word = 32 // bits
        is_ambiguous = words == _dense_words(inputs, bits)
        fits = words == -(-inputs // per_word) and not is_ambiguous
        if fits and not (packed >> (per_word * bits)).any():
            return bits, True
    for bits in range(1, 9):
        if words == _dense_words(inputs, bits):
            return bits, False
    raise ValueError(f"{words} words don't hold {inputs} codes")


def _dense_words(count: int, bits: int) -> int:
    return -(-count * bits // 32)
