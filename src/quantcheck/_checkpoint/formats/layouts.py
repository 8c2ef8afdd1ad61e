"""The tensors that a quantized projection is stored as."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal

from quantcheck._checkpoint.headers import WIDE_FLOATS, TensorInfo
from quantcheck._checkpoint.schemes import FP4, FP8, Numbers, Scheme

CODE_LEAVES = ("qweight", "weight_packed", "weight", "_weight_qdata", "blocks")
_FP8 = frozenset({"F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ"})
_SCALES = WIDE_FLOATS | _FP8 | {"F8_E8M0"}
_INT32 = frozenset({"I32"})
_INTEGERS = frozenset({"I8", "U8", "I32", "I64"})


@dataclass(frozen=True, slots=True)
class Layout:
    """How a projection's weight is stored: its packing, its scales and its tensors' names."""

    # awq, gptq and int32 pack integers into words, each along its own axis.
    packing: Literal["plain", "awq", "gptq", "int32", "int8", "fp8", "fp4"] = "plain"
    bits: int = 16
    # One scale serves a `group` of inputs, a `block`, the whole tensor, or else a row.
    group: int | None = None
    block: tuple[int, int] | None = None
    per_tensor: bool = False
    zero_points: bool = False
    # The last names of its tensors.
    codes: str = "weight"
    scale: str = "weight_scale"
    zeros: str = "weight_zero_point"
    # Packed integers are in two's complement, and not offset.
    is_signed: bool = False
    # Scalar tensors: global and input scales.
    singles: tuple[str, ...] = ()
    # Tensors that vLLM drops if they are there.
    spares: tuple[str, ...] = ()
    # No stored tensor need show these, so they don't tell two layouts apart.
    activations: Numbers = field(default=Numbers(), compare=False)

    @property
    def scheme(self) -> Scheme:
        if self.is_plain or self.packing.startswith("fp"):
            return Scheme(Numbers("float", self.bits, self.group), self.activations)
        weights = Numbers(
            "int", self.bits, self.group, symmetric=not self.zero_points, per_tensor=self.per_tensor
        )
        return Scheme(weights, self.activations)

    @property
    def is_plain(self) -> bool:
        return self.packing == "plain"

    @property
    def is_packed_integer(self) -> bool:
        return self.packing in ("awq", "gptq", "int32")

    def __str__(self) -> str:
        """The layout's name in messages. Unlike a scheme, it can tell FP8's variants apart."""
        if self.is_plain:
            return "unquantized"
        if self.block:
            return f"{self.scheme.display_name} in blocks of {self.block[0]}x{self.block[1]}"
        if self.packing == "fp8" and not self.group and str(self.activations) == str(FP8):
            return "FP8 static" if has_input_scale(self.singles) else "FP8 dynamic"
        return self.scheme.display_name


PLAIN = Layout()
# As ModelOpt stores it.
NVFP4 = Layout("fp4", 4, group=16, singles=("weight_scale_2", "input_scale"), activations=FP4)


@dataclass(frozen=True, slots=True)
class Need:
    """The dtypes and the shape that vLLM accepts for one tensor."""

    dtypes: frozenset[str]
    # None where any shape will do.
    shape: tuple[int, ...] | None
    optional: bool = False


def packed_words(packing: Literal["awq", "gptq"], bits: int, group: int, zeros: bool) -> Layout:
    """The layout of AWQ or GPTQ. A `group` of 0 or less means one scale for each row."""
    size = group if group > 0 else None
    return Layout(
        packing, bits, size, zero_points=zeros, codes="qweight", scale="scales", zeros="qzeros"
    )


@lru_cache(maxsize=4096)
def needs(layout: Layout, outputs: int, inputs: int) -> dict[str, Need]:
    """The tensors that a quantized projection must have, by last name, apart from its bias."""

    def words(values: int) -> int:
        return _ceil_div(values * layout.bits, 32)

    groups = _ceil_div(inputs, layout.group) if layout.group else 1
    if layout.packing in ("awq", "gptq"):
        is_awq = layout.packing == "awq"
        codes = (inputs, words(outputs)) if is_awq else (words(inputs), outputs)
        return {
            layout.codes: Need(_INT32, codes),
            layout.scale: Need(WIDE_FLOATS, (groups, outputs)),
            layout.zeros: Need(_INT32, (groups, words(outputs)), optional=not layout.zero_points),
            "g_idx": Need(_INTEGERS, (inputs,), optional=True),
        }
    scales = (outputs, groups)
    if layout.block:
        scales = (_ceil_div(outputs, layout.block[0]), _ceil_div(inputs, layout.block[1]))
    dtypes, columns = {
        "int32": (_INT32, words(inputs)),
        "int8": (frozenset({"I8"}), inputs),
        "fp8": (_FP8, inputs),
        "fp4": (frozenset({"U8", "I8"}), inputs // 2),
    }[layout.packing]
    # Microscaling formats store each scale as an exponent in a byte.
    exponents = {"U8"} if layout.packing.startswith("fp") and layout.group == 32 else set()
    found = {
        layout.codes: Need(dtypes, (outputs, columns)),
        layout.scale: Need(_SCALES | exponents, () if layout.per_tensor else scales),
    }
    if layout.packing == "int32":
        found["weight_shape"] = Need(_INTEGERS, (2,), optional=True)
        found["weight_g_idx"] = Need(_INTEGERS, None, optional=True)
    if layout.zero_points:
        rows = words(outputs) if layout.packing == "int32" else outputs
        found[layout.zeros] = Need(_INTEGERS, (rows, groups))
    found |= {name: Need(_SCALES | _INTEGERS, None, optional=True) for name in layout.spares}
    return found | {name: Need(_SCALES | _INTEGERS, ()) for name in layout.singles}


def stored_codes(tensors: dict[str, TensorInfo]) -> tuple[str, TensorInfo] | None:
    """The last name and the header of the tensor that holds a projection's weight."""
    for leaf in CODE_LEAVES:
        if leaf in tensors:
            return leaf, tensors[leaf]
    return None


def is_stored_quantized(tensors: dict[str, TensorInfo]) -> bool:
    if codes := stored_codes(tensors):
        return codes[1].dtype not in WIDE_FLOATS
    return any(
        leaf.startswith(("weight_scale", "_weight_scale", "scales", "qzeros")) for leaf in tensors
    )


def has_input_scale(leaves: Iterable[str]) -> bool:
    """Whether a projection's tensors, by their last names, include a static activation scale."""
    return any("input" in leaf or leaf == "activation_scale" for leaf in leaves)


def stored_sizes(layout: Layout, tensors: dict[str, TensorInfo]) -> tuple[int, int] | None:
    """A projection's (outputs, inputs) by its tensors, for an architecture that is not known."""
    codes = stored_codes(tensors)
    if codes is None or len(codes[1].shape) != 2:
        return None
    rows, columns = codes[1].shape
    if codes[0] != layout.codes or layout.is_plain:
        return rows, columns
    per_element = max(1, codes[1].bits // layout.bits) if layout.packing != "int8" else 1
    if layout.packing == "gptq":
        return columns, rows * 32 // layout.bits
    return (
        (columns * per_element, rows) if layout.packing == "awq" else (rows, columns * per_element)
    )


def same_shape(stored: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Whether two shapes are equal but for axes of length 1, which vLLM takes either way."""
    return stored == wanted or [size for size in stored if size != 1] == [
        size for size in wanted if size != 1
    ]


def _ceil_div(length: int, size: int) -> int:
    return -(-length // size)
