"""A static activation scale is judged by what it does to real inputs."""

import pytest

from quantcheck._checks.probes.records import ProbesRecord, StoredCheck
from tests.judge.saved import judged, probe
from zoo.command import defects
from zoo.frozen import thawed

SITE = "9.mlp.down_proj"


@pytest.mark.parametrize(
    ("real_error", "weights_are_wrong", "faults"),
    [(0.06, False, []), (0.4, False, ["clipped"]), (0.06, True, ["error"])],
    ids=["only noise is clipped", "real inputs are too", "it is off with nothing clipped"],
)
def test_clipping_is_told_from_a_fault_in_the_weights(real_error, weights_are_wrong, faults):
    evidence = thawed("FP8, ModelOpt")
    found = probe(evidence, SITE)
    healthy = found.score
    found.score = off = healthy.model_copy(
        update={"error": 0.25, "gain": 0.9, "real_error": real_error}
    )
    unclipped = off if weights_are_wrong else healthy
    evidence.measured.of(ProbesRecord).stored = [
        StoredCheck(site=SITE, score=off, unclipped=unclipped)
    ]
    assert [defect["evidence"]["fault"] for defect in defects(judged(evidence))] == faults
