"""Compare QUANT's experts, and the modules that no prompt runs, with their weight profiles."""

from torch import Tensor

from quantcheck._checkpoint.stored_auxiliary import AuxiliaryModules
from quantcheck._checks.probes.records import ProbesRecord
from quantcheck._checks.profiles.expert_profiles import compare_profiles
from quantcheck._checks.profiles.metrics import Profile, profile, score_profile
from quantcheck._checks.profiles.records import AuxiliaryScore, ProfilesRecord
from quantcheck._checks.session import Session

_STAGE = "reading the auxiliary modules"


def compare(session: Session) -> None:
    compare_auxiliary(session)
    if session.manifest.mixtures:
        session.unless_skipped(compare_profiles, "experts")


def compare_auxiliary(session: Session) -> None:
    """Compare the quantized auxiliary modules that no probe has reached.

    Plain tensors are compared value by value, elsewhere.
    """
    probed = {probe.site.partition("[")[0] for probe in session.of(ProbesRecord).probes}
    if not (left := [site for site in session.manifest.side_shapes if site not in probed]):
        return
    modules, recorded = AuxiliaryModules(session.checkpoint), session.files.read("side")
    for site in session.track(_STAGE, left):
        for matrix in modules.matrices({site: session.manifest.side_shapes[site]}):
            if matrix.site in recorded:
                expected = Profile.unpacked(recorded[matrix.site], len(matrix.weight))
                actual = _profile(matrix.weight, recorded["mixes"])
                score = score_profile(actual, expected, writes=False, is_rotated=False)
                session.of(ProfilesRecord).auxiliary[matrix.site] = AuxiliaryScore(
                    tensors=matrix.tensors, score=score
                )


def _profile(weight: Tensor, mixes: Tensor) -> Profile:
    return profile(weight, mixes[0, : weight.shape[0]], mixes[1, : weight.shape[1]])
