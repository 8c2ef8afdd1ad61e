"""The reference's modules, converted to QUANT's basis so that they can replace QUANT's.

Smoothing moves a factor between a norm and the projections that read it, and a rotation rotates
the residual stream. Both can be read from the files. A factor that moves between two projections
can't be read exactly, so such a pair is always replaced together.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property

from torch import Tensor

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.naming import Naming
from quantcheck._checkpoint.stored import read_tensor
from quantcheck._lint.module_map import FusedModule, Member, ModuleMap
from quantcheck._metrics.activations import error_and_gain
from quantcheck._metrics.alignment import ResidualMap, embedding_sample_size, find_residual_map
from quantcheck._recording.manifest import Manifest
from quantcheck._recording.tensors import TensorFiles
from quantcheck._repair import UnrepairableError
from quantcheck._repair.originals import Originals
from quantcheck._schema import sites

# Rounding moves the gain of a whole row or column by about 0.01, and clipping by 0.03.
_STRAY_GAIN, _STRAY_SHARE = 0.06, 0.25
_PEERS = 3


@dataclass(frozen=True, slots=True)
class _Place:
    # The site of the norm that it reads.
    norm: str | None = None
    writes_stream: bool = False
    # The projections that it feeds, or is fed by.
    partners: tuple[str, ...] = ()


class AlignedReference:
    def __init__(
        self, module_map: ModuleMap, reference: Checkpoint, manifest: Manifest, files: TensorFiles
    ) -> None:
        self.module_map, self._manifest, self._files = module_map, manifest, files
        self.originals, self.naming = (
            Originals(reference, module_map),
            Naming(module_map.checkpoint),
        )
        self.members = {it.name: it for unit in module_map.units for it in unit.members}
        self.units = {it.name: unit for unit in module_map.units for it in unit.members}
        self._strays, self._gains = cache(self._find_straying), cache(self._read_gains)

    def tensors(self, module: str) -> dict[str, Tensor]:
        """Its weight in float32, and its bias. Its `companions` must be taken with it."""
        return self._carried(self.members[module], self.basis)

    def companions(self, module: str) -> list[str]:
        """It, and any projection that it shares a changed basis with."""
        member, unit = self.members[module], self.units[module]
        if unit.is_stacked or unit.kind in ("embedding", "head"):
            raise UnrepairableError(f"{unit.name} is not stored as plain projections of a layer")
        if self.module_map.format.has_online_rotation(module):
            raise UnrepairableError(
                f"a rotation runs beside {module}, and its weights depend on it"
            )
        self.originals.weight(member)
        partners = self._places.get(module, _Place()).partners
        strays = self._strays(module)
        if strays and any(map(self._strays, partners)):
            return [module, *partners]
        # A module that strays where its like in other layers don't is broken, and not rebased.
        if strays and (peers := self._peers(module)) and all(map(self._strays, peers)):
            if any(self._strays(it) for peer in peers for it in self._places[peer].partners):
                return [module, *partners]
            if self.is_rebased:
                raise UnrepairableError(
                    f"QUANT keeps {module} in a basis that its files don't show"
                )
        return [module]

    def group(self, module: str) -> list[FusedModule]:
        """What must be in 16 bits if it is: its fused group, and its companions'."""
        found = [self.units[module]]
        for unit in found:
            named = (name for it in unit.members for name in self.companions(it.name))
            found += {
                self.units[it].name: self.units[it] for it in named if self.units[it] not in found
            }.values()
        return found

    def plain(self, name: str) -> Tensor:
        """A tensor that is no projection's. A norm that was folded into its readers stays so."""
        if (tensor := self.originals.tensor(name)) is None:
            raise UnrepairableError(f"the reference has no {name}")
        if self.is_rebased and self._manifest.width in tensor.shape:
            norm = self.naming.site(name.rpartition(".")[0])
            if sites.layer_of(norm) is None:
                raise UnrepairableError(
                    f"QUANT's stream is rotated or rescaled, and {name} with it"
                )
            if self.basis.rotation is not None and name.endswith("norm.weight"):
                return (tensor + 1 - self._gains(norm)[0]).to(tensor.dtype)
        return tensor

    @property
    def is_rebased(self) -> bool:
        return self.basis.rotation is not None or self.basis.scale != 1

    @cached_property
    def basis(self) -> ResidualMap:
        """The map from the reference's residual stream to QUANT's, solved from the files."""
        name, checkpoint = (
            f"{self.naming.module(sites.EMBEDDING)}.weight",
            self.module_map.checkpoint,
        )
        theirs = self.originals.tensor(name)
        if theirs is None or name not in checkpoint.tensors:
            return ResidualMap()
        ours = read_tensor(checkpoint, name)
        if ours.shape[1] != theirs.shape[1]:
            return ResidualMap()
        count = min(len(ours), len(theirs))
        rows = slice(0, count, max(1, count // embedding_sample_size(self._manifest.width)))
        return find_residual_map(
            ours[rows].float(),
            theirs[rows].float(),
            more_rows=lambda _: self._residual_reading_rows(),
            projection_errors=self._projection_errors,
        )[0]

    def _carried(self, member: Member, basis: ResidualMap) -> dict[str, Tensor]:
        place = self._places.get(member.name, _Place())
        weight, bias = self.originals.weight(member), self.originals.tensor(f"{member.name}.bias")
        if place.norm:
            theirs, ours = self._gains(place.norm)
            is_stream = len(ours) == self._manifest.width and not sites.is_auxiliary(place.norm)
            if (is_stream and basis.rotation is not None) or not theirs.equal(ours):
                weight = basis.turn(weight * theirs) if is_stream else weight * theirs
                weight = (weight / ours).nan_to_num(0, 0, 0)
        elif place.writes_stream:
            weight, bias = basis(weight.T).T, None if bias is None else basis(bias)
        return {"weight": weight} | ({} if bias is None else {"bias": bias.float()})

    def _read_gains(self, norm: str) -> tuple[Tensor, Tensor]:
        """The reference's and QUANT's. The recording shows whether it adds 1 to its weight."""
        name, checkpoint = f"{self.naming.module(norm)}.weight", self.module_map.checkpoint
        theirs = self.originals.tensor(name)
        if theirs is None or name not in checkpoint.tensors:
            raise UnrepairableError(f"one of the two models has no {name}")
        group = sites.LM_HEAD if norm == sites.FINAL_NORM else sites.group_of(norm)
        measured = self._files.read(self._manifest.probes_file(group)).get(f"norm/{norm}")
        offset = 0 if measured is None else round(float((measured[0] - theirs).median()))
        return theirs.float() + offset, read_tensor(checkpoint, name).float() + offset

    def _find_straying(self, module: str) -> bool:
        """Whether many of its rows or columns are not the reference's, even roughly."""
        theirs, ours = self.tensors(module)["weight"], self.originals.stored(self.members[module])
        if ours is None:
            return True
        gains = ((ours * theirs).sum(dim) / theirs.square().sum(dim) for dim in (0, 1))
        return any((~((it - 1).abs() < _STRAY_GAIN)).float().mean() > _STRAY_SHARE for it in gains)

    def _peers(self, module: str) -> list[str]:
        kind = re.sub(r"\d+", "N", module)
        alike = [it for it in self._places if it != module and re.sub(r"\d+", "N", it) == kind]
        return alike[:: max(1, len(alike) // _PEERS)][:_PEERS]

    @cached_property
    def _samples(self) -> list[tuple[Member, Tensor]]:
        """Some projections from all depths, each with QUANT's weight."""
        names = [it for it in self._places if it.startswith(self.module_map.layers)]
        members = (self.members[it] for it in names[:: max(1, len(names) // 20) | 1])
        stored = ((it, self.originals.stored(it)) for it in members)
        return [(member, it) for member, it in stored if it is not None]

    def _projection_errors(self, basis: ResidualMap) -> Iterator[float]:
        for member, stored in self._samples:
            yield error_and_gain(stored, self._carried(member, basis)["weight"])[0]

    def _residual_reading_rows(self) -> list[tuple[Tensor, Tensor]]:
        """Both models' weights [N, H] that read the residual stream, with the norms folded in."""
        return [
            (self.originals.weight(member) * gains[0], stored * gains[1])
            for member, stored in self._samples
            if (norm := self._places[member.name].norm)
            and len((gains := self._gains(norm))[0]) == self._manifest.width
        ]

    @cached_property
    def _places(self) -> dict[str, _Place]:
        manifest, module, found = self._manifest, self.naming.module, {}
        pairs = [
            (module(it.site), module(it.producer)) for it in manifest.projections if it.producer
        ]
        partners = {a: (b,) for pair in pairs for a, b in (pair, pair[::-1])}
        for it in manifest.projections:
            writes = it.out_features == manifest.width and not sites.block_of(it.site)
            found[module(it.site)] = _Place(it.norm, writes, partners.get(module(it.site), ()))
        norms = {sites.layer_of(it.site): it.norm for it in manifest.mixtures}
        for unit in (it for it in self.module_map.units if it.kind == "experts"):
            norm = norms.get(sites.layer_of(self.module_map.site_of(unit.name)))
            roles = {(it.expert, it.role): it.name for it in unit.members}
            for (expert, role), name in roles.items():
                other = roles.get(
                    (expert, {"up_proj": "down_proj", "down_proj": "up_proj"}.get(role, ""))
                )
                writes = role == "down_proj"
                found[name] = _Place(None if writes else norm, writes, (other,) if other else ())
        return {name: it for name, it in found.items() if name in self.members}


def added_bytes(units: list[FusedModule]) -> int:
    """If these were in 16 bits."""
    return sum(
        2 * member.sizes[0] * member.sizes[1]
        - sum(it.bytes for leaf, it in member.tensors.items() if leaf != "bias")
        for unit in units
        for member in unit.members
        if member.sizes and member.is_quantized
    )
