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
from quantcheck._lint.module_map import CheckpointProjection, FusedModule, ModuleMap
from quantcheck._metrics.activations import error_and_gain
from quantcheck._metrics.alignment import ResidualMap, embedding_sample_size, find_residual_map
from quantcheck._recording.manifest import Manifest
from quantcheck._recording.tensors import TensorFiles
from quantcheck._repair import UnrepairableError
from quantcheck._repair.reference_tensors import ReferenceTensors
from quantcheck._schema import sites

# Rounding moves the gain of a whole row or column by about 0.01, and clipping by 0.03.
_GAIN_TOLERANCE, _DEVIATING_SHARE = 0.06, 0.25
_PEERS = 3


@dataclass(frozen=True, slots=True)
class _Connections:
    """How a projection is connected to the rest of its layer."""

    # The site of the norm that it reads.
    norm: str | None = None
    writes_residual: bool = False
    # The projections that it feeds, or is fed by.
    partners: tuple[str, ...] = ()


class AlignedReference:
    """The reference's weights, in QUANT's basis."""

    def __init__(
        self, module_map: ModuleMap, reference: Checkpoint, manifest: Manifest, files: TensorFiles
    ) -> None:
        self.module_map, self._manifest, self._files = module_map, manifest, files
        self.reference_tensors, self.naming = (
            ReferenceTensors(reference, module_map),
            Naming(module_map.checkpoint),
        )
        self.projections = {
            projection.name: projection
            for fused in module_map.fused_modules
            for projection in fused.projections
        }
        self.fused_modules = {
            projection.name: fused
            for fused in module_map.fused_modules
            for projection in fused.projections
        }
        self._deviates, self._gains = cache(self._find_deviation), cache(self._read_gains)

    def tensors(self, module: str) -> dict[str, Tensor]:
        """A module's weight in float32, and its bias. Replace its `companions` along with it."""
        return self._converted(self.projections[module], self.basis)

    def companions(self, module: str) -> list[str]:
        """The module, and any projection that it shares a changed basis with."""
        projection, fused = self.projections[module], self.fused_modules[module]
        if fused.is_stacked or fused.kind in ("embedding", "head"):
            raise UnrepairableError(f"{fused.name} is not stored as plain projections of a layer")
        if self.module_map.format.has_online_rotation(module):
            raise UnrepairableError(
                f"a rotation runs beside {module}, and its weights depend on it"
            )
        self.reference_tensors.weight(projection)
        partners = self._connections.get(module, _Connections()).partners
        deviates = self._deviates(module)
        if deviates and any(map(self._deviates, partners)):
            return [module, *partners]
        # A module that deviates where its peers in other layers don't is broken, and not rebased.
        if deviates and (peers := self._peers(module)) and all(map(self._deviates, peers)):
            if any(
                self._deviates(partner)
                for peer in peers
                for partner in self._connections[peer].partners
            ):
                return [module, *partners]
            if self.is_rebased:
                raise UnrepairableError(
                    f"QUANT keeps {module} in a basis that its files don't show"
                )
        return [module]

    def group(self, module: str) -> list[FusedModule]:
        """The fused modules to keep in 16 bits together: this module's, and its companions'."""
        found = [self.fused_modules[module]]
        for fused in found:
            named = (
                name
                for projection in fused.projections
                for name in self.companions(projection.name)
            )
            found += {
                self.fused_modules[name].name: self.fused_modules[name]
                for name in named
                if self.fused_modules[name] not in found
            }.values()
        return found

    def plain(self, name: str) -> Tensor:
        """A tensor outside the projections. A norm that was folded into them stays folded."""
        if (tensor := self.reference_tensors.tensor(name)) is None:
            raise UnrepairableError(f"the reference has no {name}")
        if self.is_rebased and self._manifest.width in tensor.shape:
            norm = self.naming.site(name.rpartition(".")[0])
            if sites.layer_of(norm) is None:
                raise UnrepairableError(
                    f"QUANT's residual stream is rotated or rescaled, and {name} with it"
                )
            if self.basis.rotation is not None and name.endswith("norm.weight"):
                return (tensor + 1 - self._gains(norm)[0]).to(tensor.dtype)
        return tensor

    @property
    def is_rebased(self) -> bool:
        """Whether QUANT's residual stream is rotated or rescaled."""
        return self.basis.rotation is not None or self.basis.scale != 1

    @cached_property
    def basis(self) -> ResidualMap:
        """The map from the reference's residual stream to QUANT's, solved from the files."""
        name, checkpoint = (
            f"{self.naming.module(sites.EMBEDDING)}.weight",
            self.module_map.checkpoint,
        )
        theirs = self.reference_tensors.tensor(name)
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

    def _converted(self, projection: CheckpointProjection, basis: ResidualMap) -> dict[str, Tensor]:
        """The reference's weight and bias for a projection, under QUANT's norm and `basis`."""
        connections = self._connections.get(projection.name, _Connections())
        weight, bias = (
            self.reference_tensors.weight(projection),
            self.reference_tensors.tensor(f"{projection.name}.bias"),
        )
        if connections.norm:
            theirs, ours = self._gains(connections.norm)
            reads_residual = len(ours) == self._manifest.width and not sites.is_auxiliary(
                connections.norm
            )
            if (reads_residual and basis.rotation is not None) or not theirs.equal(ours):
                weight = basis.rotate(weight * theirs) if reads_residual else weight * theirs
                weight = (weight / ours).nan_to_num(0, 0, 0)
        elif connections.writes_residual:
            weight, bias = basis(weight.T).T, None if bias is None else basis(bias)
        return {"weight": weight} | ({} if bias is None else {"bias": bias.float()})

    def _read_gains(self, norm: str) -> tuple[Tensor, Tensor]:
        """A norm's gains in the reference and QUANT. The recording shows if it computes 1 + w."""
        name, checkpoint = f"{self.naming.module(norm)}.weight", self.module_map.checkpoint
        theirs = self.reference_tensors.tensor(name)
        if theirs is None or name not in checkpoint.tensors:
            raise UnrepairableError(f"one of the two models has no {name}")
        group = sites.LM_HEAD if norm == sites.FINAL_NORM else sites.group_of(norm)
        measured = self._files.read(self._manifest.probes_file(group)).get(f"norm/{norm}")
        offset = 0 if measured is None else round(float((measured[0] - theirs).median()))
        return theirs.float() + offset, read_tensor(checkpoint, name).float() + offset

    def _find_deviation(self, module: str) -> bool:
        """Whether many of a module's rows or columns are far from the reference's in scale."""
        theirs, ours = (
            self.tensors(module)["weight"],
            self.reference_tensors.dequantized_weight(self.projections[module]),
        )
        if ours is None:
            return True
        gains = ((ours * theirs).sum(dim) / theirs.square().sum(dim) for dim in (0, 1))
        return any(
            (~((gain - 1).abs() < _GAIN_TOLERANCE)).float().mean() > _DEVIATING_SHARE
            for gain in gains
        )

    def _peers(self, module: str) -> list[str]:
        """The same projection in a few other layers or experts."""
        kind = re.sub(r"\d+", "N", module)
        alike = [
            name
            for name in self._connections
            if name != module and re.sub(r"\d+", "N", name) == kind
        ]
        return alike[:: max(1, len(alike) // _PEERS)][:_PEERS]

    @cached_property
    def _samples(self) -> list[tuple[CheckpointProjection, Tensor]]:
        """Some projections from all depths, each with QUANT's weight."""
        names = [name for name in self._connections if name.startswith(self.module_map.layers)]
        projections = (self.projections[name] for name in names[:: max(1, len(names) // 20) | 1])
        stored = (
            (projection, self.reference_tensors.dequantized_weight(projection))
            for projection in projections
        )
        return [(projection, weight) for projection, weight in stored if weight is not None]

    def _projection_errors(self, basis: ResidualMap) -> Iterator[float]:
        for projection, stored in self._samples:
            yield error_and_gain(stored, self._converted(projection, basis)["weight"])[0]

    def _residual_reading_rows(self) -> list[tuple[Tensor, Tensor]]:
        """Both models' weights [N, H] that read the residual stream, with the norms folded in."""
        return [
            (self.reference_tensors.weight(projection) * gains[0], stored * gains[1])
            for projection, stored in self._samples
            if (norm := self._connections[projection.name].norm)
            and len((gains := self._gains(norm))[0]) == self._manifest.width
        ]

    @cached_property
    def _connections(self) -> dict[str, _Connections]:
        manifest, module, found = self._manifest, self.naming.module, {}
        pairs = [
            (module(facts.site), module(facts.producer))
            for facts in manifest.projections
            if facts.producer
        ]
        partners = {a: (b,) for pair in pairs for a, b in (pair, pair[::-1])}
        for facts in manifest.projections:
            writes = facts.out_features == manifest.width and not sites.block_of(facts.site)
            found[module(facts.site)] = _Connections(
                facts.norm, writes, partners.get(module(facts.site), ())
            )
        norms = {sites.layer_of(block.site): block.norm for block in manifest.mixtures}
        for fused in (fused for fused in self.module_map.fused_modules if fused.kind == "experts"):
            norm = norms.get(sites.layer_of(self.module_map.site_of(fused.name)))
            roles = {
                (projection.expert, projection.role): projection.name
                for projection in fused.projections
            }
            for (expert, role), name in roles.items():
                other = roles.get(
                    (expert, {"up_proj": "down_proj", "down_proj": "up_proj"}.get(role, ""))
                )
                writes = role == "down_proj"
                found[name] = _Connections(
                    None if writes else norm, writes, (other,) if other else ()
                )
        return {
            name: connections for name, connections in found.items() if name in self.projections
        }


def added_bytes(fused_modules: list[FusedModule]) -> int:
    """The bytes that the checkpoint would grow by if these modules were kept in 16 bits."""
    return sum(
        2 * projection.sizes[0] * projection.sizes[1]
        - sum(tensor.bytes for leaf, tensor in projection.tensors.items() if leaf != "bias")
        for fused in fused_modules
        for projection in fused.projections
        if projection.sizes and projection.is_quantized
    )
