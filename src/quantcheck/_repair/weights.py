"""Mends to the tensors: rescaled, quantized again, restored in 16 bits or copied."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from quantcheck._checkpoint.auxiliary import MTP_HEAD, canonical
from quantcheck._checkpoint.dtypes import published_dtype
from quantcheck._checkpoint.quantizing import can_quantize, quantized
from quantcheck._checkpoint.stored import read_tensor
from quantcheck._lint.module_map import FusedModule, Member, ModuleMap
from quantcheck._repair import UnrepairableError
from quantcheck._repair.aligned_reference import AlignedReference
from quantcheck._repair.patch import CheckpointPatch
from quantcheck._schema import sites
from quantcheck._schema.report import Finding, Module

_RESCALED, _REQUANTIZED = 1, 2
# A module is only scaled if, with that undone, its error is within this multiple of its format's.
_NOISE_MARGIN, _LEAST_SHIFT = 1.5, 0.05
# Each multiplies the weights, to this power. A scale that is a single value loses least.
_FACTORS = {"weight_global_scale": -1, "weight_scale_2": 1}


class Weights:
    """For one round. A module that fails again gets the next, stronger mend."""

    def __init__(
        self,
        draft: CheckpointPatch,
        module_map: ModuleMap,
        aligned: Callable[[], AlignedReference],
        tried: Counter[str],
    ) -> None:
        self._draft, self._module_map, self.aligned, self._tried = draft, module_map, aligned, tried
        self._members = {it.name: it for unit in module_map.units for it in unit.members}
        self._done: set[str] = set()

    def mend(self, finding: Finding, modules: list[str], probed: list[Module]) -> None:
        scores, changed = {it.module: it for it in probed}, dict[str, list[str]]()
        try:
            for outer in self._with_their_like(modules):
                for name in (it for it in self._within(outer) if it not in self._done):
                    what, named = self._projection(self._members[name], scores.get(name), finding)
                    changed.setdefault(what, []).extend(named)
                    self._done.update(named)
                if outer not in self._members and outer not in self._done:
                    changed.setdefault("Copied from the reference.", []).extend(self._copy(outer))
        finally:
            for what, named in changed.items():
                if named:
                    self._draft.note(finding.code, what, named)

    def widen(self, code: str, modules: list[str]) -> None:
        """Each is a projection, or holds some, as a layer's experts do."""
        aligned, named = self.aligned(), list[str]()
        try:
            for outer in modules:
                if not (within := self._within(outer)):
                    raise UnrepairableError(f"{outer} holds no projection that could be restored")
                for name in (it for it in within if it not in self._draft.widened):
                    named += self._widen(aligned.group(name))
        finally:
            if named:
                self._draft.note(code, "Restored in 16 bits from the reference.", named)

    def unmix(self, finding: Finding, modules: list[str]) -> None:
        """A fused group that is stored in two ways, and not only declared so."""
        units = (
            it for it in self._module_map.units if len({m.is_quantized for m in it.members}) > 1
        )
        mixed = [
            it.members[0].name
            for it in units
            if any(sites.is_within(m.name, outer) for m in it.members for outer in modules)
        ]
        if mixed or finding.code == "quantized-router":
            self.widen(finding.code, mixed or modules)

    def copy_mtp_head(self, finding: Finding) -> None:
        originals = self.aligned().originals
        names = [it for it in originals.names.values() if self._module_map.part_of(it) == MTP_HEAD]
        for name in names:
            self._draft.replace(name, [], partial(self._plain, name, None))
        modules = sorted({it.rpartition(".")[0] for it in names})
        self._draft.note(finding.code, "Copied from the reference.", modules)

    def _within(self, outer: str) -> list[str]:
        if outer in self._members:
            return [outer]
        return [it for it in self._members if sites.is_within(it, outer)]

    def _with_their_like(self, modules: list[str]) -> list[str]:
        """A fault in most projections of a kind is the exporter's, and is in the rest of them too,
        though it stays under their limit."""
        kinds, named = defaultdict[str, set[str]](set), set(modules)
        for name in (name for name, it in self._members.items() if it.is_quantized):
            kinds[re.sub(r"\.\d+\b", "", name)].add(name)
        most = (it for it in kinds.values() if len(it & named) > max(len(it) / 2, 1))
        return sorted(named.union(*most), key=self._module_map.forward_order)

    def _projection(
        self, member: Member, score: Module | None, finding: Finding
    ) -> tuple[str, list[str]]:
        name, unit_kind = member.name, self._kind(member)
        if self._tried[name] < _RESCALED and score and (gain := _pure_gain(score, finding)):
            self._tried[name] = _RESCALED
            if self._rescale(member, gain):
                return f"Divided its scale by {gain:.3g}.", [name]
        if unit_kind in ("embedding", "head") and not member.is_quantized:
            return "Copied from the reference.", self._copy(name)
        aligned = self.aligned()
        together = [aligned.members[it] for it in aligned.companions(name)]
        if self._tried[name] < _REQUANTIZED and all(map(_is_writable, together)):
            for it in together:
                self._tried[it.name] = _REQUANTIZED
                self._draft.replace(it.name, self._names(it), partial(self._requantized, it))
            return "Quantized again from the reference, to the nearest codes.", [
                it.name for it in together
            ]
        return "Restored in 16 bits from the reference.", self._widen(aligned.group(name))

    def _kind(self, member: Member) -> str:
        return next(
            it.kind for it in self._module_map.units if any(m is member for m in it.members)
        )

    def _rescale(self, member: Member, gain: float) -> bool:
        scale = member.choice.layout.scale if member.is_quantized else "weight"
        leaf = next((it for it in (*_FACTORS, scale) if it in member.tensors), None)
        if leaf is None or member.tensors[leaf].bits < 16:
            return False
        name, factor = f"{member.name}.{leaf}", gain ** -_FACTORS.get(leaf, 1)

        def rescaled() -> dict[str, Tensor]:
            stored = read_tensor(self._module_map.checkpoint, name)
            return {name: (stored.double() * factor).to(stored.dtype)}

        self._draft.replace(member.name, [name], rescaled)
        return True

    def _requantized(self, member: Member) -> dict[str, Tensor]:
        layout, format = member.choice.layout, self._module_map.format
        tensors, dtype = self.aligned().tensors(member.name), self._dtype(member)
        weight = tensors.pop("weight")
        made = quantized(weight, layout, dtype, format.zero_point_offset)
        if "g_idx" in member.tensors:
            inputs = weight.shape[1]
            made["g_idx"] = torch.arange(inputs, dtype=torch.int32) // (layout.group or inputs)
        made |= {leaf: it.to(dtype) for leaf, it in tensors.items()}
        return {f"{member.name}.{leaf}": it for leaf, it in made.items()}

    def _widen(self, units: list[FusedModule]) -> list[str]:
        def widened(name: str) -> dict[str, Tensor]:
            dtype = getattr(torch, published_dtype(self._module_map.checkpoint))
            return {f"{name}.{k}": it.to(dtype) for k, it in self.aligned().tensors(name).items()}

        members = [it for unit in units for it in unit.members]
        for it in members:
            self._draft.replace(it.name, self._names(it), partial(widened, it.name))
        self._draft.widened.update(it.name for it in members)
        return [it.name for it in members]

    def _copy(self, outer: str) -> list[str]:
        """Its tensors that are no projection's, where they differ or are missing."""
        aligned, checkpoint, copied = self.aligned(), self._module_map.checkpoint, []
        prefix = canonical(f"{outer}.")
        for key in (it for it in aligned.originals.names if it.startswith(prefix)):
            name = f"{outer}.{key.removeprefix(prefix)}"
            module = name.rpartition(".")[0]
            if (module in self._members and module != outer) or ".experts." in name:
                continue
            ours = read_tensor(checkpoint, name) if name in checkpoint.tensors else None
            theirs = aligned.plain(name)
            if ours is None or not ours.equal(theirs.to(ours.dtype)):
                self._draft.replace(name, [name], partial(self._plain, name, ours))
                copied.append(module)
        self._done.add(outer)
        return list(dict.fromkeys(copied))

    def _plain(self, name: str, ours: Tensor | None) -> dict[str, Tensor]:
        theirs = self.aligned().plain(name)
        if ours is not None and ours.ndim == 2 and ours.shape[1:] == theirs.shape[1:]:
            # Rows that pad a vocabulary stay.
            theirs = torch.cat([theirs, ours[len(theirs) :].to(theirs.dtype).nan_to_num(0, 0, 0)])
        return {name: theirs}

    def _names(self, member: Member) -> list[str]:
        return [f"{member.name}.{leaf}" for leaf in member.tensors]

    def _dtype(self, member: Member) -> torch.dtype:
        """Of its scales, or else of another module's."""
        leaf = member.choice.layout.scale
        other = next(it for it in (member, *self._members.values()) if leaf in it.tensors)
        return read_tensor(self._module_map.checkpoint, f"{other.name}.{leaf}").dtype


def _is_writable(member: Member) -> bool:
    """One that is stored in 16 bits stays so, even if the config's patterns match its name."""
    if not member.is_quantized or member.sizes is None:
        return False
    return can_quantize(member.choice.layout, member.sizes)


def _pure_gain(score: Module, finding: Finding) -> float | None:
    if finding.evidence.get("fault") not in ("gain", "uncompensated", "error"):
        return None
    error, gain, expected = score.error or 0, score.gain or 0, score.expected_error or 0
    noise = math.sqrt(max(0.0, error**2 - (gain - 1) ** 2))
    is_scaled = abs(gain - 1) > _LEAST_SHIFT and noise <= _NOISE_MARGIN * expected * abs(gain)
    return gain if gain and is_scaled else None
