"""No command or option leaves out a check that another would make."""

import pytest

import quantcheck
from zoo import faults, frozen, short
from zoo.command import finding
from zoo.image_faults import processor_left_out
from zoo.lint_cases import CASES


@pytest.mark.parametrize(
    "case", [case for case in CASES if case.is_drift], ids=lambda case: case.what
)
def test_compare_finds_all_that_lint_does(compare_here, tiny_model, tmp_path, case):
    base = tiny_model("llama" if case.base == "w4a16" else case.base)
    broken, twin = case.build(base, tmp_path)
    linted = quantcheck.lint(broken, reference=twin, progress=False)
    report = compare_here(twin, broken, prompts=[{"token_ids": list(range(3, 40))}])
    assert case.code in [found.code for found in linted.findings]
    assert frozen.missed(report, linted.to_dict()) == []
    assert report["exit_code"] >= linted.exit_code


def test_your_own_prompts_do_not_hide_a_collapse(quickly, small, changed, tmp_path):
    collapsed = changed(small["w8a8"], lambda copy: faults.final_norm_times_8(copy, None))
    report = quickly("smoke", collapsed, *short.flags(tmp_path))
    assert finding(report, "entropy-collapse")["severity"] == "fail"
    assert {generation["prompt"] for generation in report["generations"]} == {0, 1}


@pytest.mark.long
def test_a_flag_is_not_blamed_by_a_rerun_that_ran_less(quickly, tiny_model, changed, short_flags):
    """This model has no processor's files, which a server loads with or without the flag."""
    images = ["--limit-mm-per-prompt", '{"image": 1}']
    model = changed(tiny_model("qwen3_vl"), lambda copy: processor_left_out(copy, None))
    report = quickly("smoke", model, *short_flags, "--allow", "damaged-file", "--", *images)
    crash = finding(report, "engine-crash")
    assert (crash["evidence"]["blame"], "verified" in crash["evidence"]) == ("unknown", False)
    assert "processor's files" in crash["fix"]
