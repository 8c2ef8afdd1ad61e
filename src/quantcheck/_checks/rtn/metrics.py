"""RTN in each number format, and the error that it gives a projection's outputs."""

import torch
from torch import Tensor
from torch.nn import functional

from quantcheck._checkpoint.schemes import FP4_MAX, FP8_MAX, Numbers
from quantcheck._checks.rtn.formats import ACTIVATION_FORMATS, WEIGHT_FORMATS, key_of
from quantcheck._errors import UnmeasurableError
from quantcheck._schema.measurements import RoundingErrors

# By float dtype: the integer of its width, and its mantissa's bits.
_BITS = {
    torch.float32: (torch.int32, 23),
    torch.float16: (torch.int16, 10),
    torch.bfloat16: (torch.int16, 7),
    torch.float8_e4m3fn: (torch.int8, 3),
}
# The largest E4M3 code with one mantissa bit. Above it, rounding up would carry into the sign.
_LARGEST_FP8_CODE = 0x7C
_SAMPLED_ROWS, SAMPLED_TOKENS = 48, 32
_TINY = 1e-30


def perturb_(weight: Tensor) -> Tensor:
    """Round floats in place to one mantissa bit, which errs by about as much as a 4-bit format.

    It needs no scale, so it gives the same values in whatever order a kernel has packed them.
    """
    return _round_mantissa_(weight, 1)


def is_perturbable(weight: Tensor) -> bool:
    return weight.dtype in _BITS and weight.numel() > 0


def fake_quantize(values: Tensor, numbers: Numbers) -> Tensor:
    """Round the rows [..., K] to nearest, with scales from their range. The result is float32."""
    width = values.shape[-1]
    size = min(numbers.group or width, width)
    groups = functional.pad(values.float(), (0, -width % size)).unflatten(-1, (-1, size))
    peaks = (groups.abs().max() if numbers.per_tensor else groups.abs().amax(-1, True)) + _TINY
    if numbers.kind == "int":
        found = _to_integers(groups, peaks, numbers)
    elif numbers.bits == 8:
        found = to_fp8(groups * (FP8_MAX / peaks)) * (peaks / FP8_MAX)
    else:
        found = _to_fp4(groups, peaks)
    return found.flatten(-2)[..., :width]


def to_fp8(values: Tensor) -> Tensor:
    """Round to E4M3 at a scale of 1."""
    return values.float().clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).to(values.dtype)


def rounding_errors(weight: Tensor, inputs: Tensor) -> RoundingErrors:
    """Measure each format on a sample of a weight's rows [N, K] and of its real inputs [T, K]."""
    rows, tokens = sample(weight, _SAMPLED_ROWS).float(), sample(inputs, SAMPLED_TOKENS).float()
    sizes = (tokens @ rows.T).square().sum(1) + _TINY
    changes = [perturb_(rows.clone()), *(fake_quantize(rows, one) for one in WEIGHT_FORMATS)]
    moved = [fake_quantize(tokens, one) for one in ACTIVATION_FORMATS]
    differences = torch.cat(
        [tokens @ (torch.stack(changes) - rows).mT, (torch.stack(moved) - tokens) @ rows.T]
    )
    errors = (differences.square().sum(2) / sizes).mean(1).tolist()
    if not all(error < torch.inf for error in errors):
        raise UnmeasurableError("a projection's rounding error is not finite")
    perturbed, *rest = (float(f"{error:.3g}") for error in errors)
    return RoundingErrors(
        perturbed=perturbed,
        weights=dict(zip(map(key_of, WEIGHT_FORMATS), rest, strict=False)),
        activations=dict(
            zip(map(key_of, ACTIVATION_FORMATS), rest[len(WEIGHT_FORMATS) :], strict=True)
        ),
    )


def sample(rows: Tensor, count: int) -> Tensor:
    """Take up to `count` evenly spaced rows."""
    return rows[:: -(-len(rows) // count)]


def _round_mantissa_(values: Tensor, kept: int) -> Tensor:
    integers, mantissa = _BITS[values.dtype]
    codes, step = values.view(integers), 1 << (mantissa - kept)
    if integers == torch.int8:
        codes.copy_((codes & -0x80) | (codes & 0x7F).clamp(max=_LARGEST_FP8_CODE))
        # One code in four is a tie, so ties go to the even neighbour and not always up.
        codes.sub_(((codes & (2 * step - 1)) == step // 2).to(integers))
    codes.add_(step // 2)
    codes.bitwise_and_(-step)
    return values


def _to_integers(groups: Tensor, peaks: Tensor, numbers: Numbers) -> Tensor:
    steps = 2**numbers.bits - 1
    if numbers.symmetric:
        scales, zeros = 2 * peaks / steps, torch.tensor(steps // 2 + 1)
    else:
        low, high = groups.amin(-1, True).clamp(max=0), groups.amax(-1, True).clamp(min=0)
        scales = (high - low + _TINY) / steps
        zeros = (-low / scales).round()
    return ((groups / scales).round_().add_(zeros).clamp_(0, steps) - zeros) * scales


def _to_fp4(groups: Tensor, peaks: Tensor) -> Tensor:
    """Round to E2M1. NVFP4's groups of 16 have an FP8 scale, and MXFP4's a power of two."""
    if groups.shape[-1] <= 16:
        scales = _round_mantissa_(peaks / FP4_MAX, 3)
    else:
        scales = (_round_mantissa_(peaks, 1).log2().floor() - 2).exp2()
    codes = (groups / scales).clamp(-FP4_MAX, FP4_MAX)
    return torch.where(codes.abs() < 2, (2 * codes).round() / 2, perturb_(codes.clone())) * scales
