"""One checkpoint's tensors, sorted into matrices and the rest, and each matrix dequantized."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from quantcheck._checkpoint.auxiliary import canonical
from quantcheck._checkpoint.experts import ExpertPart, expert_part
from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.formats import read_format
from quantcheck._checkpoint.formats.base import Query, RejectedError
from quantcheck._checkpoint.formats.layouts import CODE_LEAVES, is_stored_quantized, stored_codes
from quantcheck._checkpoint.fusion import fused_name
from quantcheck._checkpoint.grids import Grid, grid_of
from quantcheck._checkpoint.headers import WIDE_FLOATS, TensorInfo
from quantcheck._checkpoint.mapped import DTYPES, mapped_tensor
from quantcheck._checkpoint.naming import CACHE_SCALE, Naming
from quantcheck._checkpoint.stored import dequantized
from quantcheck._schema import sites

# (outputs, inputs)
Shape = tuple[int, int]
# The last names of the tensors that a weight is dequantized from.
_WEIGHT_LEAVES = frozenset(
    {*CODE_LEAVES, "scales", "qzeros", "g_idx", "_weight_scale", "_weight_zero_point"}
    | {f"weight_{end}" for end in ("scale", "scale_inv", "scale_2", "global_scale")}
    | {f"weight_{end}" for end in ("zero_point", "shape", "g_idx")}
)
_ACTIVATION_LEAVES = ("input_", "output_", "activation_scale")
_SINGLE = ((), (1,))
_HALVES = ("gate_proj", "up_proj")
# Any other float tensor with more elements than this, such as a convolution's, counts as a matrix.
_LARGEST_OTHER = 2**16


@dataclass(frozen=True, slots=True)
class StoredMatrix:
    """Where a checkpoint keeps one matrix."""

    module: str
    site: str
    # Its tensors' whole names, by last name.
    names: dict[str, str]
    # Its slice of tensors that stack a layer's experts.
    index: int | None = None
    # Its part of an expert's tensor that holds both gate_proj and up_proj.
    half: int | None = None


class Weights:
    """One checkpoint's matrices and other tensors, each under a key that all spellings share."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.format = checkpoint, read_format(checkpoint)
        self.naming = Naming(checkpoint)
        self.hidden_size = checkpoint.size("hidden_size") or 0
        ends = (sites.EMBEDDING, sites.FINAL_NORM, sites.LM_HEAD)
        self._end_sites = {self.naming.module(site): site for site in ends}
        self.matrices: dict[str, StoredMatrix] = {}
        # The tensors of quantized weights, whose values are not the weights' own.
        self.codes: set[str] = set()
        modules: dict[str, dict[str, str]] = defaultdict(dict)
        for name in checkpoint.tensors:
            part = expert_part(name)
            module, leaf = (part.module, part.leaf) if part else name.rpartition(".")[::2]
            if leaf in _WEIGHT_LEAVES or (leaf == "scale" and self._has_codes(module)):
                modules[module][leaf] = name
        for module, names in modules.items():
            self._add(StoredMatrix(module, self.site(module), names))
        used = {name for matrix in self.matrices.values() for name in matrix.names.values()}
        # Each other tensor's name, but for activation and KV-cache scales.
        self.others: dict[str, str] = {}
        for name in checkpoint.tensors:
            module, _, leaf = name.rpartition(".")
            if name in used or CACHE_SCALE.search(name) or leaf.startswith(_ACTIVATION_LEAVES):
                continue
            if self._is_large(name):
                site = self.site(module if leaf == "weight" else name)
                self.matrices[canonical(name)] = StoredMatrix(
                    module or name, site, {"weight": name}
                )
            else:
                self.others[canonical(name)] = name

    def site(self, module: str) -> str:
        return self._end_sites.get(module) or self.naming.site(module)

    def tensor(self, name: str, index: int | None = None) -> Tensor:
        """A tensor, or one expert's slice of it. A scale may serve all of the experts."""
        header = self.checkpoint.tensors[name]
        return mapped_tensor(header, None if header.shape in _SINGLE else index)

    def headers(self, matrix: StoredMatrix) -> dict[str, TensorInfo]:
        return {leaf: self.checkpoint.tensors[name] for leaf, name in matrix.names.items()}

    def is_quantized(self, matrix: StoredMatrix) -> bool:
        return is_stored_quantized(self.headers(matrix))

    def shape(self, matrix: StoredMatrix) -> Shape | None:
        """A matrix's shape, if its tensors tell."""
        if (stored := self._stored_shape(matrix)) is None:
            return None
        outputs, inputs = stored[::-1] if self._is_transposed(matrix) else stored
        return (outputs if matrix.half is None else outputs // 2), inputs

    def read(self, matrices: list[tuple[StoredMatrix, Shape]]) -> list[tuple[Tensor, Grid] | None]:
        """Dequantize matrices of these shapes. Two halves of one tensor cost one reading.

        An unquantized one keeps its dtype. One that is not understood gives None.
        """
        wholes: dict[tuple[str, int | None], tuple[Tensor, Grid] | None] = {}
        found = []
        for matrix, (outputs, inputs) in matrices:
            key, count = (min(matrix.names.values()), matrix.index), 1 + (matrix.half is not None)
            if key not in wholes:
                wholes[key] = self._read_whole(matrix, (count * outputs, inputs))
            if (whole := wholes[key]) and matrix.half is not None:
                rows = slice(matrix.half * outputs, (matrix.half + 1) * outputs)
                rows = slice(matrix.half, None, 2) if self._are_interleaved else rows
                whole = whole[0][rows], whole[1].of_rows(rows)
            found.append(whole)
        return found

    def _read_whole(self, matrix: StoredMatrix, shape: Shape) -> tuple[Tensor, Grid] | None:
        headers, index = self.headers(matrix), matrix.index
        if not all(_is_readable(header, index) for header in headers.values()):
            return None
        tensors = {leaf: self.tensor(name, index) for leaf, name in matrix.names.items()}
        is_transposed = self._is_transposed(matrix)
        stored = (shape[1], shape[0]) if is_transposed else shape
        weight: Tensor | None
        grid: Grid | None
        if not is_stored_quantized(headers):
            # With a scale beside 16-bit weights, nothing says whether it was applied.
            if tensors.keys() != {"weight"} or self._stored_shape(matrix) != stored:
                return None
            weight, grid = tensors["weight"].reshape(stored), Grid(width=shape[1])
        elif self.format.unknown or (
            "weight" in tensors and tensors["weight"].dtype == torch.int32
        ):
            # The second is Quark's packing, which would pass for compressed-tensors'.
            return None
        else:
            weight = dequantized(tensors, stored, self.format.zero_point_offset)
            if weight is None or not (
                grid := grid_of(tensors, stored, is_transposed=is_transposed)
            ):
                return None
            if (grid.kind, grid.bits) == ("int", 8):
                grid = replace(grid, bits=self._bits_in_byte(matrix, tensors))
        return (weight.T if is_transposed else weight), grid

    def _bits_in_byte(self, matrix: StoredMatrix, tensors: dict[str, Tensor]) -> int:
        """The bits of codes that are stored one to an int8, as W4A8's are."""
        codes = tensors.get("weight")
        if codes is None or codes.dtype != torch.int8:
            return 8
        query = Query(matrix.module, fused_name(matrix.module), "linear", stored_quantized=True)
        with suppress(RejectedError):
            if self.format.choose(query).layout.bits == 8:
                return 8
        return max(2, max(int(codes.max()), -int(codes.min()) - 1).bit_length() + 1)

    def _add(self, matrix: StoredMatrix) -> None:
        if self.is_quantized(matrix):
            self.codes.update(matrix.names.values())
        if (codes := stored_codes(self.headers(matrix))) is None:
            return
        part, axes = expert_part(matrix.names[codes[0]]), codes[1].shape
        if not all(axes):
            return
        if part is None and len(axes) == 2:
            # Exporters rename the embedding and lm_head, as from embed_out.
            is_table = matrix.site in (sites.EMBEDDING, sites.LM_HEAD)
            self.matrices[matrix.site if is_table else canonical(matrix.module)] = matrix
        elif part and part.expert is not None and len(axes) == 2:
            self._add_expert(matrix, part, part.expert)
        elif part and part.expert is None and len(axes) > 2:
            for index in range(axes[0]):
                self._add_expert(replace(matrix, index=index), part, index)

    def _add_expert(self, matrix: StoredMatrix, part: ExpertPart, expert: int) -> None:
        """Add an expert's projection, or both if it is fused. Stacking leaves the keys alike."""
        experts = self.naming.site(part.fused_name)
        halves = enumerate(_HALVES) if part.role == "gate_up_proj" else [(None, part.role)]
        for half, role in halves:
            own = replace(matrix, site=f"{experts}.{expert}.{role}", half=half)
            self.matrices[f"{sites.group_of(experts)}/{expert}/{role}"] = own

    def _has_codes(self, module: str) -> bool:
        header = self.checkpoint.tensors.get(f"{module}.weight")
        return header is not None and header.dtype not in WIDE_FLOATS

    def _is_large(self, name: str) -> bool:
        header = self.checkpoint.tensors[name]
        is_float = header.dtype in WIDE_FLOATS and name not in self.codes
        is_bias = name.endswith("bias")
        return (
            is_float and not is_bias and header.shape[1:] != () and header.elements > _LARGEST_OTHER
        )

    def _stored_shape(self, matrix: StoredMatrix) -> Shape | None:
        headers = self.headers(matrix)
        codes = stored_codes(headers)
        assert codes is not None
        leaf, header = codes
        rows, columns, *rest = header.shape[matrix.index is not None :]
        if header.dtype in WIDE_FLOATS:
            elements = header.elements // (1 if matrix.index is None else header.shape[0])
            # A convolution has a row for each output channel.
            rows = elements // rest[-1] if rest and rows == 1 else rows
            return rows, elements // rows
        if leaf == "qweight":
            return _packed_shape(headers, rows, columns)
        has_exponents = any(one.dtype in ("F8_E8M0", "U8") for one in headers.values())
        if header.dtype == "U8" or (header.dtype == "I8" and has_exponents):
            return rows, 2 * columns * (rest[0] if rest else 1)
        if header.dtype != "I32":
            return rows, columns
        if "weight_shape" not in headers or not _is_readable(headers["weight_shape"], matrix.index):
            return None
        sizes = self.tensor(matrix.names["weight_shape"], matrix.index).flatten().tolist()
        return (int(sizes[0]), int(sizes[1])) if len(sizes) == 2 and min(sizes) > 0 else None

    def _is_transposed(self, matrix: StoredMatrix) -> bool:
        if matrix.index is not None:
            return self._stacks_are_transposed
        is_conv1d = matrix.site.rpartition(".")[2].startswith("c_") and "weight" in matrix.names
        return is_conv1d and self._has_conv1d

    @cached_property
    def _stacks_are_transposed(self) -> bool:
        """Whether stacked experts are [inputs, outputs]. A projection that is not square tells."""
        for matrix in self.matrices.values():
            if matrix.index == 0 and (shape := self._stored_shape(matrix)) and shape[0] != shape[1]:
                return shape[matrix.site.endswith("down_proj")] == self.hidden_size
        return False

    @cached_property
    def _has_conv1d(self) -> bool:
        """Whether projections are GPT-2's Conv1D, whose weight is [inputs, outputs]."""
        for matrix in self.matrices.values():
            if matrix.site.endswith(".c_fc") and "weight" in matrix.names:
                return (self._stored_shape(matrix) or (0,))[0] == self.hidden_size
        return False

    @cached_property
    def _are_interleaved(self) -> bool:
        """Whether fused experts alternate gate_proj's and up_proj's rows, as gpt-oss's do."""
        return any(name.endswith("experts.gate_up_proj_bias") for name in self.checkpoint.tensors)


def _is_readable(header: TensorInfo, index: int | None) -> bool:
    """Whether torch has a tensor's dtype, and it has this expert's slice."""
    has_slice = index is None or header.shape in _SINGLE or index < header.shape[0]
    return header.dtype in DTYPES and has_slice


def _packed_shape(headers: dict[str, TensorInfo], rows: int, columns: int) -> Shape | None:
    """The shape of a `qweight`. AWQ packs its outputs, and GPTQ its inputs."""
    last = {leaf: header.shape[-1] for leaf, header in headers.items() if header.shape}
    if (outputs := last.get("scales", columns)) != columns:
        return outputs, rows
    if "g_idx" in last:
        return outputs, last["g_idx"]
    # Zero points are packed along the outputs, at the same width as the codes.
    return (outputs, rows * outputs // last["qzeros"]) if last.get("qzeros") else None
