"""Compare from the files what no prompt runs: an audio tower, a speech head, an MTP head."""

import torch
from torch import Tensor

from quantcheck._checkpoint.stored_auxiliary import AuxiliaryModules
from quantcheck._checks.probes.records import ProbesRecord
from quantcheck._checks.session import Session
from quantcheck._checks.weights.expert_profiles import compare_profiles, record_profiles
from quantcheck._checks.weights.metrics import SUMS_ACROSS, Profile, profile, score_profile
from quantcheck._checks.weights.records import AuxiliaryScore, WeightsRecord

_STAGE = "reading the auxiliary modules"


def record(session: Session) -> None:
    if session.manifest.mixtures and "experts" not in session.skipped:
        with session.attempt("experts"):
            record_profiles(session)
    record_auxiliary(session)


def compare(session: Session) -> None:
    compare_auxiliary(session)
    if session.manifest.mixtures:
        session.unless_skipped(compare_profiles, "experts")


def record_auxiliary(session: Session) -> None:
    """Profile the auxiliary modules, and the vision tower, since QUANT may run without images."""
    modules = AuxiliaryModules(session.checkpoint)
    if not (shapes := modules.shapes()):
        return
    longest = max(map(max, shapes.values()))
    mixes = torch.randn(2, longest, SUMS_ACROSS, generator=torch.Generator().manual_seed(0))
    profiles = {"mixes": mixes}
    for site in session.track(_STAGE, list(shapes)):
        for matrix in modules.matrices({site: shapes[site]}):
            profiles[matrix.site] = _profile(matrix.weight, mixes).packed()
    session.files.write("side", profiles)
    session.manifest.side_shapes = shapes


def compare_auxiliary(session: Session) -> None:
    """Compare the quantized auxiliary modules that no probe has reached.

    Plain tensors are compared value by value, elsewhere.
    """
    probed = {probe.site.partition("[")[0] for probe in session.of(ProbesRecord).probes}
    if not (left := [site for site in session.manifest.side_shapes if site not in probed]):
        return
    modules, recorded = AuxiliaryModules(session.checkpoint), session.files.read("side")
    for site in session.track(_STAGE, left):
        for matrix in modules.matrices(
            {site: session.manifest.side_shapes[site]}, only_quantized=True
        ):
            if matrix.site in recorded:
                expected = Profile.unpacked(recorded[matrix.site], len(matrix.weight))
                actual = _profile(matrix.weight, recorded["mixes"])
                score = score_profile(actual, expected, writes=False, is_rotated=False)
                session.of(WeightsRecord).auxiliary[matrix.site] = AuxiliaryScore(
                    tensors=matrix.tensors, score=score
                )


def _profile(weight: Tensor, mixes: Tensor) -> Profile:
    return profile(weight, mixes[0, : weight.shape[0]], mixes[1, : weight.shape[1]])
