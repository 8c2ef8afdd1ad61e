"""A defect's estimated share of the loss, against the KL that its healthy twin lacks."""

import math
import statistics

import pytest

from quantcheck._checks.layers.records import LayersRecord
from tests.judge.saved import INT4, cause, judged, multiply_kl, probe, scale
from zoo import cases
from zoo.command import finding
from zoo.frozen import thawed

# The healthy W8A16 case has an FP8 KV cache and most broken ones don't, so it is no twin of theirs.
TWINS = {recipe: name for name, (recipe, _) in cases.HEALTHY.items() if recipe != "w8a16"}


def test_the_estimates_are_close_to_what_the_healthy_twins_show():
    twin_kl = {recipe: judged(name)["logits"]["kl_mean"] for recipe, name in TWINS.items()}
    errors = []
    for _, fault, recipe, _ in cases.BROKEN:
        if recipe not in TWINS:
            continue
        report = judged(f"{fault}, in {recipe}")
        shares = [row["loss_share"] for row in report["findings"] if row["loss_share"] is not None]
        if len(shares) == 1 and report["logits"] and (kl := report["logits"]["kl_mean"]):
            errors.append(shares[0] - (1 - twin_kl[recipe] / kl))
    assert len(errors) >= 20
    assert statistics.fmean(map(abs, errors)) < 0.075
    assert max(errors) < 0.2


def with_a_scale_in_layer_0():
    """Return int4 with what vLLM measured for a x1.5 scale in layer 0's down_proj."""
    evidence = thawed(INT4)
    scale(probe(evidence, "0.mlp.down_proj").score, 1.5)
    layers = evidence.measured.of(LayersRecord)
    layers.stream_error[0], layers.own_error["0"].median = 0.512, 0.507
    drift = [
        *(0.507, 0.336, 0.315, 0.316, 0.317, 0.313, 0.311, 0.301, 0.272, 0.255),
        *(0.25, 0.249, 0.249, 0.25, 0.254, 0.236, 0.241, 0.257, 0.255, 0.256),
        *(0.261, 0.258, 0.265, 0.267, 0.244, 0.239, 0.254, 0.255, 0.258, 0.393),
    ]
    for layer, median in enumerate(drift):
        layers.drift[str(layer)].median = median
    multiply_kl(evidence.measured, 1.3)
    return evidence


def test_an_early_error_that_later_layers_dilute_does_not_take_the_formats_loss():
    report = judged(with_a_scale_in_layer_0())
    assert finding(report, "layer-diverges")["loss_share"] == pytest.approx(1 - 1 / 1.3, abs=0.1)
    assert cause(report, finding(report, "kl-over-budget")) is None


@pytest.mark.parametrize("median", [0.0, 1e-30, 1e30, math.inf, math.nan])
def test_a_share_stays_a_share_whatever_one_layers_drift_is(median):
    evidence = with_a_scale_in_layer_0()
    evidence.measured.of(LayersRecord).drift["9"].median = median
    assert 0 <= finding(judged(evidence), "layer-diverges")["loss_share"] <= 1
