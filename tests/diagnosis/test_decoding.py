from types import SimpleNamespace

import numpy as np
import pytest

from quantcheck._diagnosis.decoding import decode_problems
from quantcheck._schema.measurements import DecodeRun
from tests.diagnosis.saved import INT8, judged
from zoo.frozen import thawed

STEPS = list(range(1, 97)) * 3
PREFILL = np.random.default_rng(0).exponential(0.3, len(STEPS))


def findings(*runs):
    return decode_problems(
        SimpleNamespace(measured=SimpleNamespace(decode=runs[:1]), compiled=runs[1:], manifest=None)
    )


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


def test_a_fault_only_under_compilation_advises_eager_mode():
    compiled = DecodeRun(batch=3, steps=STEPS, kl=list(PREFILL + 3), compiled=True)
    (found,) = findings(eager(PREFILL), compiled)
    assert "--enforce-eager" in found.fix


def with_decoding(quantized_kl, reference_kl, **reference_engine):
    evidence = thawed(INT8)
    evidence.manifest.engine = evidence.manifest.engine.model_copy(update=reference_engine)
    evidence.measured.decode = [eager(PREFILL + quantized_kl)]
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
