"""The reference's tensors, under the names that QUANT gives them."""

from functools import cached_property
from itertools import product, starmap

from torch import Tensor

from quantcheck._checkpoint.auxiliary import canonical
from quantcheck._checkpoint.experts import expert_part
from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.formats import read_format
from quantcheck._checkpoint.headers import WIDE_FLOATS
from quantcheck._checkpoint.naming import Naming
from quantcheck._checkpoint.stored import dequantized, read_tensor
from quantcheck._checkpoint.stored_experts import StackedLayout, stored_experts
from quantcheck._lint.module_map import CheckpointProjection, ModuleMap
from quantcheck._metrics.activations import error_and_gain
from quantcheck._repair import UnrepairableError


class ReferenceTensors:
    """Reads the reference's tensors by QUANT's names, and QUANT's weights to compare with them."""

    def __init__(self, reference: Checkpoint, module_map: ModuleMap) -> None:
        self._reference, self._module_map = reference, module_map
        # The stored name of each of the reference's tensors, by its canonical name.
        self.names = {canonical(name): name for name in reference.tensors}

    def tensor(self, name: str) -> Tensor | None:
        stored = self.names.get(canonical(name))
        return None if stored is None else read_tensor(self._reference, stored)

    def weight(self, projection: CheckpointProjection) -> Tensor:
        """Return the reference's weight of a projection: [outputs, inputs], in float32."""
        stored = self.names.get(canonical(f"{projection.name}.weight"))
        if stored is None and projection.expert is not None:
            weight = self._unstacked(projection, self._expert_layout)
        elif stored is not None and self._reference.tensors[stored].dtype not in WIDE_FLOATS:
            raise UnrepairableError(f"the reference's {projection.name} is quantized too")
        else:
            weight = self.tensor(f"{projection.name}.weight")
        if weight is None or projection.sizes not in (None, tuple(weight.shape)):
            raise UnrepairableError(f"the reference has no {projection.name} of that shape")
        return weight.float()

    def dequantized_weight(self, projection: CheckpointProjection) -> Tensor | None:
        """Return QUANT's weight of a projection, dequantized, or None if it can't be read."""
        checkpoint, offset = self._module_map.checkpoint, self._module_map.format.zero_point_offset
        tensors = {
            parameter: read_tensor(checkpoint, f"{projection.name}.{parameter}")
            for parameter in projection.tensors
        }
        return dequantized(tensors, projection.sizes, offset) if projection.sizes else None

    def _unstacked(self, projection: CheckpointProjection, layout: StackedLayout) -> Tensor | None:
        """Slice an expert's weight from the reference's tensor that stacks all of a layer's."""
        parts = self._naming.experts(self._module_map.site_of(projection.name))
        if not (parts and projection.sizes and expert_part(f"{projection.name}.weight")):
            return None
        sizes = projection.sizes
        hidden_size, intermediate_size = sizes if projection.role == "down_proj" else sizes[::-1]
        with stored_experts(self._reference, parts, read_format(self._reference)) as experts:
            by_role = experts.weights(
                projection.expert or 0, hidden_size, intermediate_size, layout
            )
        return (by_role or {}).get(projection.role)

    @cached_property
    def _naming(self) -> Naming:
        return Naming(self._reference)

    @cached_property
    def _expert_layout(self) -> StackedLayout:
        """The layout of the reference's stacked experts that best matches QUANT's first experts."""
        experts = next(fused for fused in self._module_map.fused_modules if fused.kind == "experts")

        def total_error(layout: StackedLayout) -> float:
            pairs = (
                (self.dequantized_weight(projection), self._unstacked(projection, layout))
                for projection in experts.projections[:6]
            )
            errors = (
                2.0 if ours is None or theirs is None else error_and_gain(ours, theirs)[0]
                for ours, theirs in pairs
            )
            return sum(error if error < 2 else 2 for error in errors)

        return min(starmap(StackedLayout, product((False, True), repeat=2)), key=total_error)
