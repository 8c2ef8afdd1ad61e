"""The reference's tensors, under the names that QUANT gives them."""

from functools import cached_property

from torch import Tensor

from quantcheck._checkpoint.auxiliary import canonical
from quantcheck._checkpoint.experts import expert_part
from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.formats import read_format
from quantcheck._checkpoint.headers import WIDE_FLOATS
from quantcheck._checkpoint.naming import Naming
from quantcheck._checkpoint.stored import dequantized, read_tensor
from quantcheck._checkpoint.stored_experts import Reading, stored_experts
from quantcheck._lint.module_map import Member, ModuleMap
from quantcheck._metrics.activations import error_and_gain
from quantcheck._repair import UnrepairableError


class Originals:
    def __init__(self, reference: Checkpoint, module_map: ModuleMap) -> None:
        self._reference, self._module_map = reference, module_map
        self.names = {canonical(name): name for name in reference.tensors}

    def tensor(self, name: str) -> Tensor | None:
        own = self.names.get(canonical(name))
        return None if own is None else read_tensor(self._reference, own)

    def weight(self, member: Member) -> Tensor:
        """[outputs, inputs], in float32."""
        own = self.names.get(canonical(f"{member.name}.weight"))
        if own is None and member.expert is not None:
            weight = self._sliced(member, self._reading)
        elif own is not None and self._reference.tensors[own].dtype not in WIDE_FLOATS:
            raise UnrepairableError(f"the reference's {member.name} is quantized too")
        else:
            weight = self.tensor(f"{member.name}.weight")
        if weight is None or member.sizes not in (None, tuple(weight.shape)):
            raise UnrepairableError(f"the reference has no {member.name} of that shape")
        return weight.float()

    def stored(self, member: Member) -> Tensor | None:
        """QUANT's own, if it can be read."""
        checkpoint, offset = self._module_map.checkpoint, self._module_map.format.zero_point_offset
        tensors = {it: read_tensor(checkpoint, f"{member.name}.{it}") for it in member.tensors}
        return dequantized(tensors, member.sizes, offset) if member.sizes else None

    def _sliced(self, member: Member, reading: Reading) -> Tensor | None:
        """From a tensor that stacks all of a layer's experts."""
        parts = self._naming.experts(self._module_map.site_of(member.name))
        if not (parts and member.sizes and expert_part(f"{member.name}.weight")):
            return None
        width, inner = member.sizes if member.role == "down_proj" else member.sizes[::-1]
        with stored_experts(self._reference, parts, read_format(self._reference)) as experts:
            return (experts.weights(member.expert or 0, width, inner, reading) or {}).get(
                member.role
            )

    @cached_property
    def _naming(self) -> Naming:
        return Naming(self._reference)

    @cached_property
    def _reading(self) -> Reading:
        """The one that is most like QUANT's first experts."""
        members = next(it.members for it in self._module_map.units if it.kind == "experts")[:6]

        def misfit(reading: Reading) -> float:
            pairs = ((self.stored(it), self._sliced(it, reading)) for it in members)
            errors = (
                2.0 if ours is None or theirs is None else error_and_gain(ours, theirs)[0]
                for ours, theirs in pairs
            )
            return sum(it if it < 2 else 2 for it in errors)

        return min((Reading(a, b) for a in (False, True) for b in (False, True)), key=misfit)
