"""The projections of auxiliary modules, dequantized from the files."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from quantcheck._checkpoint.experts import ExpertPart, expert_part
from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.formats import read_format
from quantcheck._checkpoint.formats.layouts import is_stored_quantized
from quantcheck._checkpoint.headers import TensorInfo
from quantcheck._checkpoint.naming import Naming
from quantcheck._checkpoint.stored import read_projection
from quantcheck._checkpoint.stored_experts import stored_experts

Shapes = dict[str, tuple[int, int]]
# The tensors that dequantizing a weight does not read.
_UNREAD = ("bias", "input_", "output_", "activation_scale")


class Matrix(NamedTuple):
    """One dequantized weight, with the names of the tensors that it was read from."""

    site: str
    # [outputs, inputs]
    weight: Tensor
    tensors: list[str]


class AuxiliaryModules:
    """The projections and routed experts of a checkpoint that are outside its language model."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._format = checkpoint, read_format(checkpoint)
        self._naming = naming = Naming(checkpoint)
        self._modules: dict[str, dict[str, TensorInfo]] = defaultdict(dict)
        self._experts: dict[str, dict[str, ExpertPart]] = defaultdict(dict)
        for name in filter(naming.part_of, checkpoint.tensors):
            if part := expert_part(name):
                self._experts[part.fused_name][name] = part
            else:
                module, _, leaf = name.rpartition(".")
                self._modules[module][leaf] = checkpoint.tensors[name]

    def matrices(self, shapes: Shapes) -> Iterator[Matrix]:
        """Dequantize each quantized projection in `shapes` that is understood and fits."""
        for module, tensors in self._modules.items():
            site = self._naming.site(module)
            is_wanted = site in shapes and is_stored_quantized(tensors)
            if is_wanted and (
                projection := read_projection(module, tensors, shapes[site], self._format)
            ):
                read = [f"{module}.{leaf}" for leaf in tensors if not leaf.startswith(_UNREAD)]
                yield Matrix(site, projection.weight, read)
        for unit, parts in self._experts.items():
            leaves = {part.leaf: self._checkpoint.tensors[name] for name, part in parts.items()}
            site = self._naming.site(unit)
            if site in shapes and is_stored_quantized(leaves):
                yield from self._expert_matrices(site, parts, *shapes[site])

    def _expert_matrices(
        self, site: str, parts: dict[str, ExpertPart], hidden_size: int, intermediate_size: int
    ) -> Iterator[Matrix]:
        read: dict[int | None, list[str]] = defaultdict(list)
        for name, part in parts.items():
            names = read[part.expert]
            if not part.leaf.startswith(_UNREAD):
                names.append(name)
        count = self._checkpoint.tensors[read[None][0]].shape[0] if None in read else 0
        with stored_experts(self._checkpoint, parts, self._format) as stored:
            for expert in range(count) or [index for index in read if index is not None]:
                tried = (
                    stored.weights(expert, hidden_size, intermediate_size, reading)
                    for reading in stored.candidate_layouts()
                )
                for role, weight in next(filter(None, tried), {}).items():
                    yield Matrix(f"{site}.{expert}.{role}", weight, read[None if count else expert])
