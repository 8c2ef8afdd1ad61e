"""Fixes to the tensors: rescale, requantize, restore in 16 bits, or copy from the reference."""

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
from quantcheck._lint.module_map import CheckpointProjection, FusedModule, ModuleMap
from quantcheck._repair import UnrepairableError
from quantcheck._repair.aligned_reference import AlignedReference
from quantcheck._repair.patch import CheckpointPatch, TensorFactory
from quantcheck._schema import sites
from quantcheck._schema.report import Finding, Module

# The fixes that a projection may have had, from the weakest. Restoring it in 16 bits comes last.
_RESCALED, _REQUANTIZED = 1, 2
# A module is only rescaled if its gain is this far from 1, and if, with the gain undone, its error
# is within this multiple of its format's.
_MIN_GAIN_SHIFT, _NOISE_MARGIN = 0.05, 1.5
# Each global scale multiplies the weights, to this power. As a single value, it loses least.
_GLOBAL_SCALE_POWERS = {"weight_global_scale": -1, "weight_scale_2": 1}
_COPIED = "Copied from the reference."
_RESTORED = "Restored in 16 bits from the reference."


class WeightFixer:
    """Adds one round's fixes of tensors to a patch.

    `tried` has the strongest fix that each projection has had, and lasts across rounds, so one
    that fails again gets the next fix.
    """

    def __init__(
        self,
        patch: CheckpointPatch,
        module_map: ModuleMap,
        aligned: Callable[[], AlignedReference],
        tried: Counter[str],
    ) -> None:
        self._patch, self._module_map, self.aligned, self._tried = patch, module_map, aligned, tried
        self._projections = {
            projection.name: projection
            for fused in module_map.fused_modules
            for projection in fused.projections
        }
        self._fixed: set[str] = set()

    def fix(self, finding: Finding, modules: list[str], probed: list[Module]) -> None:
        """Fix each projection in these modules, and copy their other tensors from the reference."""
        probes = {probe.module: probe for probe in probed}
        changed = defaultdict[str, list[str]](list)
        try:
            for module in self._with_peers(modules):
                for name in self._projections_in(module):
                    if name in self._fixed:
                        continue
                    description, names = self._fix_projection(
                        self._projections[name], probes.get(name), finding
                    )
                    changed[description] += names
                    self._fixed.update(names)
                if module not in self._projections and module not in self._fixed:
                    changed[_COPIED] += self._copy_unquantized(module)
        finally:
            for description, names in changed.items():
                if names:
                    self._patch.log(finding.code, description, names)

    def keep_in_16_bits(self, code: str, modules: list[str]) -> None:
        """Restore these modules in 16 bits. Each is a projection, or holds some, as experts do."""
        aligned, restored = self.aligned(), list[str]()
        try:
            for module in modules:
                if not (names := self._projections_in(module)):
                    raise UnrepairableError(f"{module} holds no projection that could be restored")
                for name in names:
                    if name not in self._patch.kept_in_16_bits:
                        restored += self._restore(aligned.group(name))
        finally:
            if restored:
                self._patch.log(code, _RESTORED, restored)

    def restore_partly_quantized(self, finding: Finding, modules: list[str]) -> None:
        """Restore in 16 bits a quantized router, or a fused module that is stored in two ways.

        One that is only declared in two ways is left for the ignore list to fix.
        """
        mixed = [
            fused.projections[0].name
            for fused in self._module_map.fused_modules
            if len({projection.is_quantized for projection in fused.projections}) > 1
            and any(
                sites.is_within(projection.name, module)
                for projection in fused.projections
                for module in modules
            )
        ]
        if mixed or finding.code == "quantized-router":
            self.keep_in_16_bits(finding.code, mixed or modules)

    def copy_mtp_head(self, finding: Finding) -> None:
        stored = self.aligned().reference_tensors.names.values()
        names = [name for name in stored if self._module_map.part_of(name) == MTP_HEAD]
        for name in names:
            self._patch.replace_tensors(name, [], partial(self._from_reference, name, None))
        modules = sorted({name.rpartition(".")[0] for name in names})
        self._patch.log(finding.code, _COPIED, modules)

    def _projections_in(self, module: str) -> list[str]:
        if module in self._projections:
            return [module]
        return [name for name in self._projections if sites.is_within(name, module)]

    def _with_peers(self, modules: list[str]) -> list[str]:
        """Add every projection of a kind, such as `q_proj`, if most of that kind are named.

        Such a fault is the exporter's, and is in the rest too, though it stays under their limit.
        """
        by_kind, named = defaultdict[str, set[str]](set), set(modules)
        for name, projection in self._projections.items():
            if projection.is_quantized:
                by_kind[re.sub(r"\.\d+\b", "", name)].add(name)
        faulty = (
            peers for peers in by_kind.values() if len(peers & named) > max(len(peers) / 2, 1)
        )
        return sorted(named.union(*faulty), key=self._module_map.forward_order)

    def _fix_projection(
        self, projection: CheckpointProjection, probe: Module | None, finding: Finding
    ) -> tuple[str, list[str]]:
        """Apply the weakest fix not yet tried. Return its description, and the modules changed."""
        name = projection.name
        gain = _stored_gain(name, finding) or (probe and _pure_gain(probe, finding))
        if self._tried[name] < _RESCALED and gain:
            self._tried[name] = _RESCALED
            if self._rescale(projection, gain):
                return f"Divided its scale by {gain:.3g}.", [name]
        if self._kind(projection) in ("embedding", "head") and not projection.is_quantized:
            return _COPIED, self._copy_unquantized(name)
        aligned = self.aligned()
        companions = [aligned.projections[companion] for companion in aligned.companions(name)]
        if self._tried[name] < _REQUANTIZED and all(map(_can_requantize, companions)):
            for companion in companions:
                self._tried[companion.name] = _REQUANTIZED
                self._replace(companion, partial(self._requantized, companion))
            names = [companion.name for companion in companions]
            return "Requantized from the reference, by round-to-nearest.", names
        return _RESTORED, self._restore(aligned.group(name))

    def _kind(self, projection: CheckpointProjection) -> str:
        return next(
            fused.kind
            for fused in self._module_map.fused_modules
            if any(other is projection for other in fused.projections)
        )

    def _replace(self, projection: CheckpointProjection, factory: TensorFactory) -> None:
        """Replace all of a projection's tensors."""
        names = [f"{projection.name}.{parameter}" for parameter in projection.tensors]
        self._patch.replace_tensors(projection.name, names, factory)

    def _rescale(self, projection: CheckpointProjection, gain: float) -> bool:
        """Divide a projection's output by `gain`, if it has a scale of 16 bits or more to do so."""
        scale = projection.choice.layout.scale if projection.is_quantized else "weight"
        parameter = next(
            (name for name in (*_GLOBAL_SCALE_POWERS, scale) if name in projection.tensors), None
        )
        if parameter is None or projection.tensors[parameter].bits < 16:
            return False
        name = f"{projection.name}.{parameter}"
        factor = gain ** -_GLOBAL_SCALE_POWERS.get(parameter, 1)

        def rescaled() -> dict[str, Tensor]:
            stored = read_tensor(self._module_map.checkpoint, name)
            return {name: (stored.double() * factor).to(stored.dtype)}

        self._patch.replace_tensors(projection.name, [name], rescaled)
        return True

    def _requantized(self, projection: CheckpointProjection) -> dict[str, Tensor]:
        layout, format = projection.choice.layout, self._module_map.format
        reference, dtype = self.aligned().tensors(projection.name), self._scale_dtype(projection)
        weight = reference.pop("weight")
        tensors = quantized(weight, layout, dtype, format.zero_point_offset)
        if "g_idx" in projection.tensors:
            inputs = weight.shape[1]
            tensors["g_idx"] = torch.arange(inputs, dtype=torch.int32) // (layout.group or inputs)
        tensors |= {parameter: tensor.to(dtype) for parameter, tensor in reference.items()}
        return {f"{projection.name}.{parameter}": tensor for parameter, tensor in tensors.items()}

    def _restore(self, group: list[FusedModule]) -> list[str]:
        """Put these modules in 16 bits, and return the names of their projections."""

        def in_16_bits(name: str) -> dict[str, Tensor]:
            dtype = getattr(torch, published_dtype(self._module_map.checkpoint))
            return {
                f"{name}.{parameter}": tensor.to(dtype)
                for parameter, tensor in self.aligned().tensors(name).items()
            }

        projections = [projection for fused in group for projection in fused.projections]
        for projection in projections:
            self._replace(projection, partial(in_16_bits, projection.name))
        names = [projection.name for projection in projections]
        self._patch.kept_in_16_bits.update(names)
        return names

    def _copy_unquantized(self, outer: str) -> list[str]:
        """Copy a module's tensors that are no projection's, where they differ or are missing.

        Return the submodules that changed.
        """
        aligned, checkpoint, copied = self.aligned(), self._module_map.checkpoint, []
        prefix = canonical(f"{outer}.")
        for key in aligned.reference_tensors.names:
            if not key.startswith(prefix):
                continue
            name = f"{outer}.{key.removeprefix(prefix)}"
            module = name.rpartition(".")[0]
            if (module in self._projections and module != outer) or ".experts." in name:
                continue
            ours = read_tensor(checkpoint, name) if name in checkpoint.tensors else None
            theirs = aligned.plain(name)
            if ours is None or not ours.equal(theirs.to(ours.dtype)):
                self._patch.replace_tensors(name, [name], partial(self._from_reference, name, ours))
                copied.append(module)
        self._fixed.add(outer)
        return list(dict.fromkeys(copied))

    def _from_reference(self, name: str, ours: Tensor | None) -> dict[str, Tensor]:
        """Return the reference's tensor, with any rows by which QUANT's pads the vocabulary."""
        theirs = self.aligned().plain(name)
        if ours is not None and ours.ndim == 2 and ours.shape[1:] == theirs.shape[1:]:
            theirs = torch.cat([theirs, ours[len(theirs) :].to(theirs.dtype).nan_to_num(0, 0, 0)])
        return {name: theirs}

    def _scale_dtype(self, projection: CheckpointProjection) -> torch.dtype:
        """Return the dtype of a projection's scales, or of another's if its own are missing."""
        scale = projection.choice.layout.scale
        owner = next(
            other for other in (projection, *self._projections.values()) if scale in other.tensors
        )
        return read_tensor(self._module_map.checkpoint, f"{owner.name}.{scale}").dtype


def _can_requantize(projection: CheckpointProjection) -> bool:
    """Whether a projection is stored quantized, in a layout that we can write.

    One that is stored in 16 bits stays so, even if the config's patterns match its name.
    """
    if not projection.is_quantized or projection.sizes is None:
        return False
    return can_quantize(projection.choice.layout, projection.sizes)


def _stored_gain(module: str, finding: Finding) -> float | None:
    """Return the gain that the files show, if the finding is of that alone in this whole module."""
    evidence = finding.evidence
    is_whole = not (evidence.get("rows") or evidence.get("columns") or "expert" in evidence)
    is_located = finding.location is not None and finding.location.module == module
    is_gain = finding.code == "weights-differ" and evidence.get("fault") == "gain"
    return evidence.get("gain") if is_gain and is_whole and is_located else None


def _pure_gain(probe: Module, finding: Finding) -> float | None:
    """Return a projection's gain, if a wrong factor on its output is all that is wrong with it."""
    if finding.evidence.get("fault") not in ("gain", "uncompensated", "error"):
        return None
    error, gain, expected = probe.error or 0, probe.gain or 0, probe.expected_error or 0
    noise = math.sqrt(max(0.0, error**2 - (gain - 1) ** 2))
    is_scaled = abs(gain - 1) > _MIN_GAIN_SHIFT and noise <= _NOISE_MARGIN * expected * abs(gain)
    return gain if gain and is_scaled else None
