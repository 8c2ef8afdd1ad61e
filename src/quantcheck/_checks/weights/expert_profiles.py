"""Each projection of each expert, from the files. No engine can run one of those alone."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from quantcheck import _thresholds as thresholds
from quantcheck._checkpoint.formats import read_format
from quantcheck._checkpoint.naming import Naming
from quantcheck._checkpoint.stored_experts import (
    Reading,
    StoredExperts,
    Weights,
    clamped_swiglu,
    stored_experts,
)
from quantcheck._checks.session import Session
from quantcheck._checks.weights import capture
from quantcheck._checks.weights.metrics import (
    SUMS_ACROSS,
    Profile,
    moved_factors,
    profile,
    score_profile,
)
from quantcheck._checks.weights.records import WeightsRecord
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
    stream_mix: Tensor
    scale: float = 1.0

    def matrices(self, weights: Weights) -> Weights:
        """Each as [inner, stream]."""
        return {
            role: it.T / self.scale if role == _DOWN else it * self.gain
            for role, it in weights.items()
        }

    def profile(self, matrix: Tensor) -> Profile:
        return profile(matrix, self.inner_mix, self.stream_mix)


def record_profiles(session: Session) -> None:
    """Only of a layer whose files, as they are read here, give the engine's own answers."""
    recorded, width = session.files.read("experts"), session.manifest.width
    for block, stored in _layers(session):
        site, inner = block.site, stored.inner_width(width) or 0
        fits = {it: _fit(stored, it, inner, recorded, site) for it in stored.readings()}
        reading = max(fits, key=fits.__getitem__)
        if not fits[reading] > thresholds.READING_FITS:
            continue
        mix = torch.randn(inner, SUMS_ACROSS, generator=torch.Generator().manual_seed(0))
        frame = _Frame(_gain(session, block), mix, recorded["sketch"][:, :SUMS_ACROSS])
        if profiles := _profiles(stored, reading, frame, block.experts):
            recorded[f"mix/{site}"] = mix
            recorded |= {f"{role}/{site}": it for role, it in profiles.items()}
    session.files.write("experts", recorded)


def _profiles(
    stored: StoredExperts, reading: Reading, frame: _Frame, experts: int
) -> dict[str, Tensor]:
    """By role, a row for each expert. Empty unless every expert has every role."""
    inner, width = len(frame.inner_mix), len(frame.stream_mix)
    found: dict[str, Tensor] = {}
    for expert in range(experts):
        matrices = frame.matrices(stored.weights(expert, width, inner, reading) or {})
        rows = {role: frame.profile(it).packed() for role, it in matrices.items()}
        if expert == 0:
            # Rows that were kept one by one would lie among the freed matrices, and pin them.
            found = {role: it.repeat(experts, 1) for role, it in rows.items()}
        if rows.keys() != found.keys():
            return {}
        for role, row in rows.items():
            found[role][expert] = row
    return found


def compare_profiles(session: Session) -> None:
    recorded = session.files.read("experts")
    stream_mix = session.basis.turn(recorded["sketch"][:, :SUMS_ACROSS].T).T
    for block, stored in _layers(session):
        if (mix := recorded.get(f"mix/{block.site}")) is None:
            continue
        frame = _Frame(_gain(session, block), mix, stream_mix, session.basis.scale)
        layer = _Layer(block, stored, frame, recorded, session.basis.rotation is not None)
        readings = stored.readings()
        reading = min(readings, key=layer.misfit) if readings[1:] else readings[0]
        for expert in range(block.experts):
            session.of(WeightsRecord).expert_files |= layer.scores(expert, reading)


@dataclass(frozen=True, slots=True)
class _Layer:
    block: RecordedMoEBlock
    stored: StoredExperts
    frame: _Frame
    recorded: dict[str, Tensor]
    is_rotated: bool

    def scores(self, expert: int, reading: Reading) -> dict[str, ProbeScore]:
        frame, site = self.frame, self.block.site
        inner, width = len(frame.inner_mix), len(frame.stream_mix)
        matrices = frame.matrices(self.stored.weights(expert, width, inner, reading) or {})
        if not matrices or any(f"{role}/{site}" not in self.recorded for role in matrices):
            return {}
        before = {
            it: Profile.unpacked(self.recorded[f"{it}/{site}"][expert], inner) for it in matrices
        }
        after = {role: frame.profile(it) for role, it in matrices.items()}
        names = {role: f"{site}.experts.{expert}.{role}" for role in matrices}
        sizes = (it[role].inner for it in (after, before) for role in (_UP, _DOWN))
        if (factors := moved_factors(*sizes)) is not None:
            after[_UP] = frame.profile(matrices[_UP] / factors[:, None])
            after[_DOWN] = frame.profile(matrices[_DOWN] * factors[:, None])
            # Whatever is wrong with either's scale now shows here.
            names[_DOWN] = f"{site}.experts.{expert}"
        return {
            names[it]: score_profile(
                after[it], before[it], writes=it == _DOWN, is_rotated=self.is_rotated
            )
            for it in matrices
        }

    def misfit(self, reading: Reading) -> float:
        tried = (self.scores(it, reading) for it in range(min(_EXPERTS_TRIED, self.block.experts)))
        errors = [it.error if it.error < 1 else 1.0 for scores in tried for it in scores.values()]
        return statistics.fmean(errors or [2.0])


def _layers(session: Session) -> Iterator[tuple[RecordedMoEBlock, StoredExperts]]:
    naming, format = Naming(session.checkpoint), read_format(session.checkpoint)
    for block in session.track("reading the experts' files", session.manifest.mixtures):
        with stored_experts(session.checkpoint, naming.experts(block.site), format) as stored:
            yield block, stored


def _gain(session: Session, block: RecordedMoEBlock) -> Tensor:
    return session.call(capture.norm_gain, site=block.norm) if block.norm else torch.ones(1)


def _fit(
    stored: StoredExperts, reading: Reading, inner: int, recorded: dict[str, Tensor], site: str
) -> float:
    """The cosine between the first expert's answers, from the files and from the engine.

    The files don't say what its activation is, so the one that fits best counts. GELU is near
    enough to SiLU. Each side is taken about its mean, where a bias would fit under any reading.
    """
    rows = recorded[f"rows/{site}"].float()
    if (weights := stored.weights(0, rows.shape[1], inner, reading)) is None:
        return 0.0
    biases = stored.biases(0, reading)
    up, *gate = (
        functional.linear(rows, weights[it], biases.get(it)) for it in (_UP, _GATE) if it in weights
    )
    tried = (
        [functional.silu(gate[0]) * up, clamped_swiglu(gate[0], up)]
        if gate
        else [up.relu().square()]
    )
    answers = [it @ weights[_DOWN].T @ recorded["sketch"] for it in tried]
    theirs, *ours = (
        (it - it.mean(0)).flatten() for it in (recorded[f"answers/{site}"][0], *answers)
    )
    return max(float(torch.cosine_similarity(it, theirs, dim=0, eps=1e-20)) for it in ours)
