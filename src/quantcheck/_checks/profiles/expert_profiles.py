"""Compare each projection of each expert from the files. No engine can run one of those alone."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from quantcheck._checkpoint.formats import read_format
from quantcheck._checkpoint.naming import Naming
from quantcheck._checkpoint.stored_experts import (
    StackedLayout,
    StoredExperts,
    Weights,
    stored_experts,
)
from quantcheck._checks.profiles import capture
from quantcheck._checks.profiles.metrics import (
    SUMS_ACROSS,
    Profile,
    moved_factors,
    profile,
    score_profile,
)
from quantcheck._checks.profiles.records import ProfilesRecord
from quantcheck._checks.session import Session
from quantcheck._recording.manifest import RecordedMoEBlock
from quantcheck._schema.measurements import ProbeScore

_GATE, _UP, _DOWN = "gate_proj", "up_proj", "down_proj"
_EXPERTS_TRIED = 3


@dataclass(frozen=True, slots=True)
class _Frame:
    """How a model's weights are carried over to the reference's basis, and summed."""

    # The norm's gain, which is folded into the projections that read it.
    gain: Tensor
    inner_mix: Tensor
    residual_mix: Tensor
    scale: float = 1.0

    def matrices(self, weights: Weights) -> Weights:
        """Return each projection's weight as [intermediate, hidden], in the reference's basis."""
        return {
            role: weight.T / self.scale if role == _DOWN else weight * self.gain
            for role, weight in weights.items()
        }

    def profile(self, matrix: Tensor) -> Profile:
        return profile(matrix, self.inner_mix, self.residual_mix)


def compare_profiles(session: Session) -> None:
    recorded = session.files.read("experts")
    if not any(name.startswith("mix/") for name in recorded):
        return
    residual_mix = session.basis.rotate(recorded["sketch"][:, :SUMS_ACROSS].T).T
    for block, stored in _layers(session):
        if (mix := recorded.get(f"mix/{block.site}")) is None:
            continue
        frame = _Frame(_gain(session, block), mix, residual_mix, session.basis.scale)
        layer = _Layer(block, stored, frame, recorded, session.basis.rotation is not None)
        layouts = stored.candidate_layouts()
        layout = min(layouts, key=layer.misfit) if layouts[1:] else layouts[0]
        for expert in range(block.experts):
            session.of(ProfilesRecord).expert_files |= layer.scores(expert, layout)


@dataclass(frozen=True, slots=True)
class _Layer:
    """One MoE block of QUANT's files, with the reference's profiles."""

    block: RecordedMoEBlock
    stored: StoredExperts
    frame: _Frame
    recorded: dict[str, Tensor]
    is_rotated: bool

    def scores(self, expert: int, layout: StackedLayout) -> dict[str, ProbeScore]:
        frame, site = self.frame, self.block.site
        inner, hidden_size = len(frame.inner_mix), len(frame.residual_mix)
        matrices = frame.matrices(self.stored.weights(expert, hidden_size, inner, layout) or {})
        if not matrices or any(f"{role}/{site}" not in self.recorded for role in matrices):
            return {}
        before = {
            role: Profile.unpacked(self.recorded[f"{role}/{site}"][expert], inner)
            for role in matrices
        }
        after = {role: frame.profile(matrix) for role, matrix in matrices.items()}
        names = {role: f"{site}.experts.{expert}.{role}" for role in matrices}
        sizes = (profiles[role].inner for profiles in (after, before) for role in (_UP, _DOWN))
        if (factors := moved_factors(*sizes)) is not None:
            after[_UP] = frame.profile(matrices[_UP] / factors[:, None])
            after[_DOWN] = frame.profile(matrices[_DOWN] * factors[:, None])
            # Whatever is wrong with either's scale now shows here.
            names[_DOWN] = f"{site}.experts.{expert}"
        return {
            names[role]: score_profile(
                after[role], before[role], writes=role == _DOWN, is_rotated=self.is_rotated
            )
            for role in matrices
        }

    def misfit(self, layout: StackedLayout) -> float:
        """Return the mean error of the first few experts when read in this layout."""
        tried = (
            self.scores(expert, layout) for expert in range(min(_EXPERTS_TRIED, self.block.experts))
        )
        errors = [
            score.error if score.error < 1 else 1.0 for scores in tried for score in scores.values()
        ]
        return statistics.fmean(errors or [2.0])


def _layers(session: Session) -> Iterator[tuple[RecordedMoEBlock, StoredExperts]]:
    naming, format = Naming(session.checkpoint), read_format(session.checkpoint)
    for block in session.track("reading the experts' files", session.manifest.mixtures):
        with stored_experts(session.checkpoint, naming.experts(block.site), format) as stored:
            yield block, stored


def _gain(session: Session, block: RecordedMoEBlock) -> Tensor:
    return session.call(capture.norm_gain, site=block.norm) if block.norm else torch.ones(1)
