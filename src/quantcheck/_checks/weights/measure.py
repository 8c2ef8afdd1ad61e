"""What no prompt runs is compared from the files: an audio tower, a speech head, a draft head."""

import torch
from torch import Tensor

from quantcheck._checkpoint.stored_auxiliary import AuxiliaryModules
from quantcheck._checks.probes.records import ProbesRecord
from quantcheck._checks.session import Session
from quantcheck._checks.weights.expert_profiles import compare_profiles, record_profiles
from quantcheck._checks.weights.metrics import SUMS_ACROSS, Profile, profile, score_profile
from quantcheck._checks.weights.records import AuxiliaryScore, WeightsRecord

_STAGE = "reading what no prompt runs"


def record(session: Session) -> None:
    if session.manifest.mixtures and "experts" not in session.skipped:
        with session.attempt("experts"):
            record_profiles(session)
    record_side_files(session)


def compare(session: Session) -> None:
    compare_side_files(session)
    if session.manifest.mixtures:
        session.unless_skipped(compare_profiles, "experts")


def record_side_files(session: Session) -> None:
    """The vision tower too, since QUANT may be run without pictures."""
    parts = AuxiliaryModules(session.checkpoint)
    if not (shapes := parts.shapes()):
        return
    longest = max(map(max, shapes.values()))
    mixes = torch.randn(2, longest, SUMS_ACROSS, generator=torch.Generator().manual_seed(0))
    profiles = {"mixes": mixes}
    for site in session.track(_STAGE, list(shapes)):
        for it in parts.matrices({site: shapes[site]}):
            profiles[it.site] = _profile(it.weight, mixes).packed()
    session.files.write("side", profiles)
    session.manifest.side_shapes = shapes


def compare_side_files(session: Session) -> None:
    """The quantized ones that no probe has reached. Plain tensors are compared value by value."""
    probed = {it.site.partition("[")[0] for it in session.of(ProbesRecord).probes}
    if not (left := [site for site in session.manifest.side_shapes if site not in probed]):
        return
    parts, recorded = AuxiliaryModules(session.checkpoint), session.files.read("side")
    for site in session.track(_STAGE, left):
        for it in parts.matrices({site: session.manifest.side_shapes[site]}, only_quantized=True):
            if it.site in recorded:
                expected = Profile.unpacked(recorded[it.site], len(it.weight))
                actual = _profile(it.weight, recorded["mixes"])
                score = score_profile(actual, expected, writes=False, is_rotated=False)
                session.of(WeightsRecord).auxiliary[it.site] = AuxiliaryScore(
                    tensors=it.tensors, score=score
                )


def _profile(weight: Tensor, mixes: Tensor) -> Profile:
    return profile(weight, mixes[0, : weight.shape[0]], mixes[1, : weight.shape[1]])
