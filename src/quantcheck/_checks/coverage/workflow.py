"""Against a recording up to format 5, compare the tensors that the engine's run says nothing of."""

from quantcheck._checkpoint.weightless import shows_every_weight
from quantcheck._checks.case import case_of
from quantcheck._checks.coverage.rules import unmeasured
from quantcheck._checks.evidence import Evidence
from quantcheck._checks.profiles.records import TensorChanges
from quantcheck._checks.steps import FollowUp
from quantcheck._lint.drift.sketches import paired


def follow_up(evidence: Evidence, run: FollowUp) -> Evidence:
    if run.reference is None or shows_every_weight(run.reference):
        return evidence
    if (case := case_of(evidence)) is None:
        return evidence
    names, tensors = unmeasured(case), run.quantized.tensors
    with paired(run.quantized, run.reference, run.hashes) as pairing:
        unchanged = [name for name in names if pairing.is_unchanged(name, tensors[name])]
        # Where rows were added, nothing says which are the reference's.
        changes = {
            name: pairing.change(name, tensors[name])
            for name in sorted({*names} - {*unchanged})
            if pairing.has_same_shape(name, tensors[name])
        }
    changed = {name: change for name, change in changes.items() if change is not None}
    return evidence.having(TensorChanges(unchanged=unchanged, changed=changed))
