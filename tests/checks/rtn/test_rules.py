"""The RTN baseline and its findings, on saved evidence of trained models in vLLM."""

from dataclasses import replace

import pytest

import quantcheck
from quantcheck._checkpoint.schemes import FP8, UNKNOWN, Numbers, Scheme
from quantcheck._checks.logits.records import LogitsRecord
from quantcheck._judge.judge import judge
from quantcheck._options.gate import Gate
from tests.judge.saved import INT4, judged, multiply_kl
from zoo import frozen, rtn
from zoo.command import codes, finding

RTN, WITH_CACHE, ROTATED, EXPERTS = rtn.FROZEN


def thawed(name, times=1):
    evidence = frozen.thawed(name, rtn.EVIDENCE)
    multiply_kl(evidence.measured, times)
    return evidence


def with_schemes(name, change):
    evidence = thawed(name)
    schemes = change(evidence.linted.inventory.schemes)
    inventory = replace(evidence.linted.inventory, schemes=schemes)
    return replace(evidence, linted=replace(evidence.linted, inventory=inventory))


def logits(evidence):
    return judge(evidence, Gate()).logits


def severity(report):
    return next(
        (one["severity"] for one in report["findings"] if one["code"] == "kl-above-rtn"), None
    )


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        (RTN, {"attention", "mlp"}),
        (WITH_CACHE, {"attention", "mlp", "kv_cache"}),
        (EXPERTS, {"experts"}),
    ],
)
def test_an_rtn_export_is_on_a_par_with_its_baseline(name, parts):
    report = judged(thawed(name))
    found = report["logits"]
    assert found["kl_rtn"] == pytest.approx(found["kl_mean"], rel=0.3)
    assert found["rtn"]["by_part"].keys() == parts | {"floor"}
    assert sum(found["rtn"]["by_part"].values()) == pytest.approx(found["kl_rtn"])
    for rows in (found["by_kind"], found["by_position"]):
        pooled = sum(row["kl_rtn"] * row["tokens"] for row in rows) / found["tokens"]
        assert pooled == pytest.approx(found["kl_rtn"])
    assert severity(report) is None
    assert "on a par with RTN" in report["stdout"]


def test_the_ceiling_says_whether_the_format_or_the_recipe_is_the_cause():
    assert "The format is the cause" in finding(judged(thawed(RTN)), "kl-over-budget")["message"]
    worse = judged(thawed(ROTATED))
    assert (worse["verdict"], severity(worse)) == ("warn", "warn")
    assert "The format and the recipe both" in finding(worse, "kl-over-budget")["message"]
    assert (
        worse["logits"]["rtn"]["excess"][0]["modules"][0]
        in finding(worse, "kl-above-rtn")["message"]
    )


@pytest.mark.parametrize(("times", "expected"), [(0.4, None), (2.2, "warn"), (8, "fail")])
def test_limits_are_ratios_and_the_users_budget_rules(times, expected):
    report = judged(thawed(WITH_CACHE, times))
    assert severity(report) == expected
    assert ("better than RTN" in report["stdout"]) == (expected is None)
    assert judged(thawed(WITH_CACHE, times), max_kl=1)["verdict"] == "pass"
    assert judged(thawed(WITH_CACHE, times), allow=["kl-over-budget"])["verdict"] == "pass"


def test_one_wild_token_is_no_worse_recipe():
    evidence = thawed(WITH_CACHE)
    found = logits(evidence)
    evidence.measured.of(LogitsRecord).scores[0].kl[3] = found.kl_mean * found.tokens
    report = judged(evidence)
    assert severity(report) is None
    assert "within noise of RTN" in report["stdout"]


def test_one_kind_of_prompt_is_flagged_though_the_mean_hides_it():
    evidence = thawed(WITH_CACHE, 0.7)
    for score in evidence.measured.of(LogitsRecord).scores:
        if evidence.prompts[score.prompt].kind == "languages":
            score.kl = [6 * kl for kl in score.kl]
    report = judged(evidence)
    assert report["logits"]["kl_mean"] < 1.5 * report["logits"]["kl_rtn"]
    assert finding(report, "kl-above-rtn")["evidence"]["slices"] == ["on languages prompts"]


def test_the_baseline_follows_each_modules_own_scheme():
    whole = logits(thawed(RTN)).rtn.by_part

    def half_of_the_mlps(schemes):
        return {
            name: one
            for name, one in schemes.items()
            if "mlp" in name and int(name.split(".")[2]) % 2
        }

    half = logits(with_schemes(RTN, half_of_the_mlps)).rtn.by_part
    assert half.keys() == {"mlp", "floor"}
    assert half["mlp"] == pytest.approx(whole["mlp"] / 2, rel=0.25)
    with_head = with_schemes(RTN, lambda schemes: schemes | {"model.embed_tokens": Scheme(FP8)})
    assert "model.embed_tokens" in logits(with_head).rtn.reason


@pytest.mark.parametrize("scheme", [Scheme(Numbers("int", 2, 64)), UNKNOWN])
def test_under_4_bits_or_unknown_is_compared_with_w4a16_and_can_only_warn(scheme):
    evidence = with_schemes(RTN, lambda schemes: dict.fromkeys(schemes, scheme))
    multiply_kl(evidence.measured, 20)
    report = judged(evidence)
    assert (report["logits"]["rtn"]["scheme"], severity(report)) == ("int4/128 weights", "warn")
    assert "worse than RTN in W4A16" in " ".join(report["stdout"].split())


def test_what_the_baseline_does_not_cover_makes_it_null_and_says_why():
    other_cache = thawed(WITH_CACHE)
    other_cache.measured.engine.kv_cache_dtype = "nvfp4"
    offloaded = thawed(RTN)
    offloaded.manifest.sensitivities, offloaded.manifest.streamed = None, True
    for evidence, why in (
        (INT4, "earlier release"),
        (other_cache, "nvfp4"),
        (offloaded, "offload"),
    ):
        report = judged(evidence)
        assert report["logits"]["kl_rtn"] is None
        assert why in report["logits"]["rtn"]["reason"]
        assert "no RTN baseline" in report["stdout"]
        assert "kl-above-rtn" not in codes(report)


def test_a_saved_report_is_judged_alike_and_every_form_has_the_first_screen(tmp_path):
    quantcheck.Report(judge(thawed(ROTATED), Gate(max_kl=1))).save(tmp_path / "report.json")
    report = quantcheck.load_report(tmp_path / "report.json").judged(fresh=True)
    assert severity(report.to_dict()) == "warn"
    report.save_html(tmp_path / "page.html")
    report.save_model_card(tmp_path / "card.md")
    page, card = ((tmp_path / name).read_text() for name in ("page.html", "card.md"))
    for text in (str(report), page, card):
        plain = " ".join(text.replace("`", "").split())
        for fact in ("worse than RTN", "noise floor", "W4A16", "task accuracy", "vllm", "Gate"):
            assert fact in plain
    assert len(card.splitlines()) <= 25
    for name in ("kinds", "positions"):
        assert f'id="{name}"' in page
        assert [trace.name for trace in report.figure(name).data][:2] == ["quantized", "RTN"]
