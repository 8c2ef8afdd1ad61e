"""Tensors that no probe reaches, in tiny random models."""

import pytest

import quantcheck
from zoo import short
from zoo.command import defects
from zoo.drafting import with_mtp_head

pytestmark = pytest.mark.engine

GATED_NORM = "model.language_model.layers.1.linear_attn.norm"


def uncovered(report):
    return {
        name: part["reason"] for part in report["coverage"]["uncovered"] for name in part["modules"]
    }


@pytest.fixture(params=["weights", "recording"])
def reference(request, engine_here, tiny_model, tmp_path):
    if request.param == "weights":
        return tiny_model("qwen3_5")
    folder = tmp_path / "recording"
    quantcheck.record(tiny_model("qwen3_5"), folder, engine="transformers", **short.KEYWORDS)
    return folder


def test_what_is_not_probed_must_be_unchanged(compare_here, reference, tiny_model, changed):
    def in_float16(copy):
        copy.tensors[f"{GATED_NORM}.weight"] = copy.tensors[f"{GATED_NORM}.weight"].half()

    healthy = compare_here(reference, changed(tiny_model("qwen3_5"), in_float16))
    counts = healthy["coverage"]
    assert (healthy["verdict"], counts["uncovered"]) == ("pass", []), healthy["stdout"]
    assert counts["measured"] + counts["unchanged"] == counts["tensors"]
    assert counts["unchanged"] == 15

    def in_one_channel(copy):
        copy.tensors[f"{GATED_NORM}.weight"][0] *= 1.5

    (found,) = defects(compare_here(reference, changed(tiny_model("qwen3_5"), in_one_channel)))
    assert (found["code"], found["location"]["module"]) == ("tensor-drift", GATED_NORM)


def test_a_tensor_that_the_reference_lacks_is_uncovered(compare_here, tiny_model, changed):
    whole = changed(tiny_model("qwen3_5"), with_mtp_head)
    report = compare_here(changed(whole, lambda copy: copy.replace("mtp", {})), whole)
    assert (report["verdict"], report["exit_code"], defects(report)) == ("inconclusive", 2, [])
    assert "mtp.fc" in uncovered(report)
    assert "mtp.fc" in report["stdout"]
