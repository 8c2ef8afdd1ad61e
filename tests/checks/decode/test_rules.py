from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from quantcheck._checks.compiled.records import CompiledRuns
from quantcheck._checks.decode.records import DecodeRecord
from quantcheck._checks.decode.rules import decode_problems
from quantcheck._judge.reruns import next_rerun
from quantcheck._options.flags import EngineFlags
from quantcheck._options.gate import Gate
from quantcheck._schema.measurements import RAN, DecodeRun, Measurements, Records
from tests.judge.saved import INT8, judged
from zoo.command import finding, skipped
from zoo.frozen import thawed

STEPS = list(range(1, 97)) * 3
PREFILL = np.random.default_rng(0).exponential(0.3, len(STEPS))


def findings(*runs):
    measured = Records().having(DecodeRecord(runs=runs))
    return decode_problems(SimpleNamespace(of=measured.of, manifest=None, kl_floor=0.0))


def eager(kl):
    return DecodeRun(batch=3, steps=STEPS, kl=list(kl), kl_prefill=list(PREFILL))


def test_rounding_noise_and_one_outlier_are_no_fault():
    noisy = PREFILL * np.random.default_rng(1).lognormal(0, 0.4, len(STEPS))
    noisy[-1] = 15
    assert findings(eager(noisy)) == []


@pytest.mark.parametrize("garbage", [6.0, np.nan])
def test_garbage_that_sets_in_late_is_found_with_its_step(garbage):
    (found,) = findings(eager(np.where(np.array(STEPS) >= 70, garbage, PREFILL)))
    assert found.evidence["from_step"] == 70


def compiled_run(evidence, added_kl):
    run = DecodeRun(batch=3, steps=STEPS, kl=list(PREFILL + added_kl), compiled=True)
    measured = Measurements(engine=evidence.measured.engine, checks={"compiled": RAN})
    return measured.having(DecodeRecord(runs=[run]))


def with_compiled_reference(evidence, added_kl):
    reference = None if added_kl is None else compiled_run(evidence, added_kl)
    runs = evidence.common.of(CompiledRuns).model_copy(update={"reference": reference})
    return evidence.having(runs)


@pytest.fixture
def wrong_when_compiled():
    evidence = thawed(INT8)
    evidence.measured.of(DecodeRecord).runs = evidence.manifest.decode = [eager(PREFILL)]
    return evidence.having(CompiledRuns(quantized=compiled_run(evidence, 3)))


def test_a_fault_only_under_compilation_advises_eager_mode(wrong_when_compiled):
    for added_kl in (None, 0):
        report = judged(with_compiled_reference(wrong_when_compiled, added_kl))
        assert "--enforce-eager" in finding(report, "decode-diverges")["fix"]


def test_an_eager_rerun_cannot_blame_a_flag_for_it(wrong_when_compiled):
    flags = EngineFlags(extra=("--max-num-seqs", "8"))
    assert next_rerun(replace(wrong_when_compiled, flags=flags), Gate()) is None


def test_one_that_the_reference_has_too_is_the_engines(wrong_when_compiled):
    report = judged(with_compiled_reference(wrong_when_compiled, 3))
    (check,) = skipped(report)
    assert (report["verdict"], check["name"]) == ("inconclusive", "compiled")
    assert check["reason"].startswith("the engine is at fault")


def with_decoding(quantized_kl, reference_kl, **reference_engine):
    evidence = thawed(INT8)
    evidence.manifest.engine = evidence.manifest.engine.model_copy(update=reference_engine)
    evidence.measured.of(DecodeRecord).runs = [eager(PREFILL + quantized_kl)]
    evidence.manifest.decode = [eager(PREFILL + reference_kl)]
    return judged(evidence, max_kl=0.1)


@pytest.mark.parametrize(
    ("quantized_kl", "reference_kl", "reference_engine", "verdict"),
    [
        (3, 0, {}, "fail"),
        (3, 3, {}, "inconclusive"),
        (0, 3, {}, "inconclusive"),
        (3, 3, {"device": "Another"}, "inconclusive"),
        (0, 3, {"device": "Another"}, "pass"),
        (3, 3, {"name": "transformers"}, "fail"),
    ],
)
def test_decoding_is_judged_only_where_the_reference_passes_it(
    quantized_kl, reference_kl, reference_engine, verdict
):
    assert with_decoding(quantized_kl, reference_kl, **reference_engine)["verdict"] == verdict


def test_one_fault_that_leaves_the_two_on_either_side_of_the_limit_is_the_engines():
    def run(kl):
        return [DecodeRun(batch=3, steps=STEPS, kl=[kl] * len(STEPS), kl_prefill=[0] * len(STEPS))]

    evidence = thawed(INT8)
    evidence.measured.of(DecodeRecord).runs, evidence.manifest.decode = run(0.11), run(0.09)
    assert judged(evidence)["verdict"] == "inconclusive"
    evidence.manifest.decode = run(0.01)
    assert judged(evidence)["verdict"] == "fail"
