"""Attribution and the rules on modules: one figure of healthy evidence is changed at a time."""

import math

import pytest

from quantcheck._checkpoint.schemes import UNKNOWN
from quantcheck._checks.layers.records import LayersRecord
from quantcheck._checks.probes.records import ProbesRecord, StoredCheck
from quantcheck._checks.profiles.records import TensorChanges
from quantcheck._checks.range.records import RangeRecord
from tests.judge.saved import INT4, INT8, SMOOTHED, cause, judged, probe, scale
from zoo.command import defects, finding, places
from zoo.frozen import thawed

SITE, MODULE = "7.mlp.gate_proj", "model.layers.7.mlp.gate_proj"
NORM = "7.post_attention_layernorm"


@pytest.mark.parametrize(
    ("figures", "kind"),
    [
        ({"error": math.nan}, "non-finite"),
        ({"error": 1, "gain": 0}, "dead"),
        ({"error": 0.52, "gain": 1.5}, "gain"),
        ({"error": 0.9}, "error"),
        ({"row_error": 5}, "row"),
        ({"band_error": 1, "band_gain": 0}, "group"),
        ({"bias_error": 0.9}, "bias"),
    ],
)
def test_each_kind_of_wrong_answer_is_named(figures, kind):
    evidence = thawed(INT4)
    found = probe(evidence, SITE)
    found.score = found.score.model_copy(update=figures)
    (defect,) = defects(judged(evidence))
    assert (defect["location"]["module"], defect["evidence"]["fault"]) == (MODULE, kind)


def test_the_same_error_is_healthy_in_4_bits_and_a_defect_in_8():
    for name, expected in ((INT4, []), (INT8, [MODULE])):
        evidence = thawed(name)
        probe(evidence, SITE).score.error = 0.2
        assert places(judged(evidence)) == expected


@pytest.mark.parametrize(
    ("gain_in_files", "missing", "blame"),
    [
        (1.5, [], "weights"),
        (1, [], "engine"),
        (None, ["weight_scale"], "weights"),
        (None, [], "unknown"),
    ],
)
def test_the_files_own_answer_says_whose_fault_it_is(gain_in_files, missing, blame):
    evidence = thawed(INT8)
    in_engine = probe(evidence, SITE).score
    in_files = in_engine.model_copy() if gain_in_files else None
    scale(in_engine, 1.5)
    if in_files:
        scale(in_files, gain_in_files)
    evidence.measured.of(ProbesRecord).stored = [
        StoredCheck(site=SITE, score=in_files, missing=missing)
    ]
    assert finding(judged(evidence), "layer-diverges")["evidence"]["blame"] == blame


def test_a_norm_that_moved_alone_is_blamed_and_its_readers_are_not():
    evidence = thawed(INT8)
    change = next(norm for norm in evidence.measured.of(ProbesRecord).norms if norm.site == NORM)
    change.error, change.gain = 1.0, 2.0
    for reader in (probe(evidence, f"7.mlp.{name}_proj") for name in ("gate", "up")):
        reader.without_norm = reader.score.model_copy()
        scale(reader.score, 2)
    assert places(judged(evidence)) == [f"model.layers.{NORM}"]


def test_a_reader_that_smoothing_left_out_is_blamed_and_the_norm_is_not():
    evidence = thawed(SMOOTHED)
    reader = probe(evidence, "7.self_attn.k_proj")
    reader.score, reader.without_norm = reader.without_norm, reader.score
    (defect,) = defects(judged(evidence))
    assert defect["location"]["module"] == "model.layers.7.self_attn.k_proj"
    assert defect["evidence"]["fault"] == "uncompensated"


@pytest.mark.parametrize(("cancellation", "count"), [(-0.9, 0), (0.0, 2)])
def test_two_wrong_projections_are_healthy_only_if_one_undoes_the_other(cancellation, count):
    evidence = thawed(INT8)
    down = probe(evidence, "7.mlp.down_proj")
    scale(down.score, 2)
    scale(probe(evidence, down.pair.producer).score, 0.5)
    down.pair.cancellation = cancellation
    assert len(places(judged(evidence))) == count


def test_a_small_error_in_every_layer_is_one_finding():
    evidence = thawed(INT8)
    for layer in range(30):
        probe(evidence, f"{layer}.mlp.gate_proj").score.error = 0.11
    (defect,) = defects(judged(evidence))
    assert len(defect["evidence"]["modules"]) == 30
    probe(evidence := thawed(INT8), SITE).score.error = 0.11
    assert defects(judged(evidence)) == []


def test_a_layer_that_is_wrong_between_healthy_projections_is_down_to_a_changed_setting():
    evidence = thawed(INT8)
    evidence.measured.of(LayersRecord).own_error["7"].median = evidence.measured.of(
        LayersRecord
    ).own_error["7.self_attn"].median = 3
    alone = finding(judged(evidence), "layer-diverges")
    assert alone["location"]["module"] == "model.layers.7.self_attn"
    assert alone["evidence"]["blame"] == "unknown"
    evidence.measured.engine.settings["rms_norm_eps"] = 0.5
    report = judged(evidence)
    layer = finding(report, "layer-diverges")
    assert (cause(report, layer), layer["evidence"]["blame"]) == ("config-drift", "config")


@pytest.mark.parametrize(("stream_error", "blamed_on"), [(None, None), (50, "layer-diverges")])
def test_nan_follows_from_an_earlier_defect_only_if_that_is_large(stream_error, blamed_on):
    evidence = thawed(INT8)
    scale(probe(evidence, SITE).score, 1.2)
    if stream_error:
        evidence.measured.of(LayersRecord).stream_error[7] = evidence.measured.of(
            LayersRecord
        ).own_error["7"].median = stream_error
    next(
        peak for peak in evidence.measured.of(RangeRecord).ranges if peak.site == "20.mlp.up_proj"
    ).non_finite = 3
    report = judged(evidence)
    assert cause(report, finding(report, "non-finite")) == blamed_on


def test_a_module_of_an_unknown_format_is_uncovered_and_fails_only_if_it_is_ruined():
    evidence = thawed(INT8)
    evidence.linted.inventory.schemes[MODULE] = UNKNOWN
    probe(evidence, SITE).score.error = 0.45
    report = judged(evidence)
    (left,) = report["coverage"]["uncovered"]
    assert (report["verdict"], left["modules"], left["tensors"]) == ("inconclusive", [MODULE], 2)
    assert "format is unknown" in left["reason"]
    probe(evidence, SITE).score.error = math.nan
    assert places(judged(evidence)) == [MODULE]


def test_a_projection_that_was_found_and_not_probed_is_uncovered_unless_it_is_unchanged():
    evidence = thawed(INT8)
    evidence.measured.of(ProbesRecord).probes.remove(probe(evidence, SITE))
    evidence.measured.of(ProbesRecord).unprobed[SITE] = "it never ran"
    report = judged(evidence)
    assert report["coverage"]["uncovered"] == [
        {"modules": [MODULE], "tensors": 2, "reason": "it never ran"}
    ]
    assert (report["exit_code"], MODULE in report["stdout"]) == (2, True)
    assert judged(evidence, allow=["coverage:*.gate_proj"])["exit_code"] == 0
    assert judged(evidence, allow=["coverage:*.up_proj"])["exit_code"] == 2
    same = judged(
        evidence.having(TensorChanges(unchanged=[f"{MODULE}.weight", f"{MODULE}.weight_scale"]))
    )
    assert (same["verdict"], same["coverage"]["unchanged"]) == ("pass", 2)
