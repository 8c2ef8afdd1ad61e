"""QUANT's matrices and other tensors, each with the reference's, a layer at a time."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

import psutil
import torch

from quantcheck._checkpoint.headers import WIDE_FLOATS
from quantcheck._checkpoint.inert import is_inert
from quantcheck._checks.weights.matrices import Shape, StoredMatrix, Weights
from quantcheck._checks.weights.records import TOO_LARGE, Skipped
from quantcheck._checks.weights.references import Reference
from quantcheck._schema import sites

UNREADABLE = "their format or shape is not understood"
_NO_COUNTERPART = "the reference has no such matrix"
_INTEGERS = frozenset({"BOOL", "U8", "I32", "I64"})


@dataclass(frozen=True, slots=True)
class MatrixPair:
    ours: StoredMatrix
    # The reference's key for it, and its shape there.
    key: str
    shape: Shape

    @property
    def site(self) -> str:
        return self.ours.site

    @property
    def role(self) -> str:
        return self.site.rpartition(".")[2]


@dataclass(slots=True)
class Layer:
    """A decoder layer, a tower's block, or what lies at one end of either."""

    # By the module around them, such as an attention block or one expert.
    blocks: dict[str, list[MatrixPair]] = field(default_factory=lambda: defaultdict(list))
    # The key of each of QUANT's tensors that is no matrix, by its name.
    tensors: dict[str, str] = field(default_factory=dict)

    @property
    def pairs(self) -> list[MatrixPair]:
        return [pair for block in self.blocks.values() for pair in block]


def paired_layers(ours: Weights, reference: Reference) -> tuple[dict[str, Layer], list[Skipped]]:
    """Return QUANT's layers by site, and what it has that can't be compared."""
    layers: dict[str, Layer] = defaultdict(Layer)
    theirs, skipped = reference.weights, list[Skipped]()
    memory = psutil.virtual_memory().total
    # Tensors of QUANT's own beside a weight, such as `pre_quant_scale`, change what it means.
    extended = {
        name.rpartition(".")[0]
        for key, name in ours.others.items()
        if key not in theirs.others and not name.endswith("bias") and not is_inert(name)
    }
    for key, matrix in ours.matrices.items():
        if is_transform(ours, matrix):
            continue
        if key not in theirs.matrices and matrix.site == sites.LM_HEAD:
            key = sites.EMBEDDING
        shape = reference.shape(key) if key in theirs.matrices else None
        if shape and torch.float32.itemsize * math.prod(shape) > memory:
            skipped.append(Skipped(name=matrix.module, site=matrix.site, reason=TOO_LARGE))
        elif shape and matrix.module not in extended:
            block = layers[sites.layer_or_end(matrix.site)].blocks[sites.parent_of(matrix.site)]
            block.append(MatrixPair(matrix, key, shape))
        else:
            reason = UNREADABLE if key in theirs.matrices else _NO_COUNTERPART
            skipped.append(Skipped(name=matrix.module, site=matrix.site, reason=reason))
    for key, name in ours.others.items():
        if key not in theirs.others:
            continue
        site = ours.site(name.rpartition(".")[0])
        our, their = ours.checkpoint.tensors[name], theirs.checkpoint.tensors[theirs.others[key]]
        dtypes = {our.dtype, their.dtype}
        are_values = name not in ours.codes and (dtypes <= WIDE_FLOATS or dtypes <= _INTEGERS)
        if our.shape == their.shape and are_values:
            layers[sites.layer_or_end(site)].tensors[name] = key
        else:
            skipped.append(Skipped(name=name, site=site, reason=UNREADABLE))
    return layers, skipped


def is_transform(weights: Weights, matrix: StoredMatrix) -> bool:
    """Whether a matrix is an online rotation's own, and so no weight of the model's."""
    name, _, location = matrix.module.rpartition(".")[2].rpartition("_")
    return name in weights.format.transforms and location in ("input", "output")
