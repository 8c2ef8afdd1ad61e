"""Speculative decoding in real vLLM."""

import pytest

from zoo import tiny
from zoo.command import codes, finding, skipped
from zoo.drafting import with_mtp_head


def speculative_flags(method):
    config = f'{{"method": "{method}", "num_speculative_tokens": 2}}'
    return ("--max-new-tokens", 24, "--", "--speculative-config", config)


def test_an_mtp_head_whose_drafts_are_rejected_is_found(run, changed, tmp_path):
    model = tiny.build("qwen3_5", tmp_path / "model", layer_types=["full_attention"] * 4)
    reference = changed(model, with_mtp_head)
    flags = (*tiny.ANY_LOSS, *speculative_flags("mtp"), "--language-model-only")
    twin = changed(reference, lambda copy: copy.in_int8(r".*layers.*mlp.*_proj"))
    healthy = run(twin, *flags, reference=reference)
    assert (healthy["verdict"], skipped(healthy)) == ("pass", []), healthy["stdout"]
    assert min(healthy["speculation"]["reference"], healthy["speculation"]["quantized"]) > 0.3

    def scramble_mtp_head(copy):
        copy.tensors["mtp.fc.weight"] = copy.tensors["mtp.fc.weight"].flip(0)

    report = run(changed(twin, scramble_mtp_head), *flags, reference=reference)
    assert finding(report, "drafts-rejected")["severity"] == "fail"
    assert report["speculation"]["quantized"] < 0.05


@pytest.mark.long
def test_a_real_model_keeps_its_acceptance_of_ngrams(run, small):
    report = run(small["w8a8"], *speculative_flags("ngram"))
    assert (skipped(report), "drafts-rejected" in codes(report)) == ([], False), report["stdout"]
    assert report["speculation"]["quantized"] > 0
