"""Compare from the files the tensors that the engine's run says nothing of."""

from pathlib import Path

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.naming import Naming
from quantcheck._checkpoint.weightless import SKETCHES
from quantcheck._checks.case import case_of
from quantcheck._checks.coverage.rules import tensors_outside, unmeasured
from quantcheck._checks.evidence import Evidence
from quantcheck._checks.steps import FollowUp
from quantcheck._checks.weights.records import TensorChanges
from quantcheck._errors import blaming_the_reference
from quantcheck._lint.drift.sketches import paired, write_sketches
from quantcheck._recording.manifest import Manifest


def export(checkpoint: Checkpoint, manifest: Manifest, folder: Path) -> None:
    """Store sketches of the reference's tensors that no probe reaches."""
    probed = [projection.site for projection in manifest.projections]
    probed += [f"{block.site}.experts" for block in manifest.mixtures]
    with blaming_the_reference():
        names = tensors_outside(checkpoint.tensors, Naming(checkpoint), probed)
        write_sketches(checkpoint, names, folder / SKETCHES)


def follow_up(evidence: Evidence, run: FollowUp) -> Evidence:
    if run.reference is None or (case := case_of(evidence)) is None:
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
