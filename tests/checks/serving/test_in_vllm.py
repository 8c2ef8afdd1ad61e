"""`compare REF URL` against a real `vllm serve` of a tiny model, on loopback."""

import json

import pytest

import quantcheck
from zoo import servers, serving_faults, short, tasks, tiny
from zoo.command import defects, skipped, statuses

pytestmark = [pytest.mark.integration, pytest.mark.engine]
KEY = "sk-not-for-printing"
CHECKS = ("prompt", "answers", "prefix-cache", "later-turn", "load", "decode", "long-prompt")


@pytest.fixture(scope="module")
def models(common):
    return tiny.llama_and_w4a16(common / "llama-and-w4a16")


@pytest.fixture(scope="module")
def vllm(models, tmp_path_factory):
    """The server's URL, and the file that names the conditions under which it goes wrong."""
    switch, env = serving_faults.install(tmp_path_factory.mktemp("plugin"))
    with servers.vllm(models[1], "--api-key", KEY, env=env) as url:
        yield url, switch


@pytest.fixture
def url(vllm, monkeypatch):
    monkeypatch.setenv("QUANTCHECK_API_KEY", KEY)
    vllm[1].write_text("")
    return vllm[0]


def test_a_healthy_server_passes_every_check_near_its_checkpoints_kl_and_task_scores(
    run, models, url, tmp_path
):
    reference, w4a16 = models
    files = ",".join(map(str, tasks.for_model(reference, tmp_path, 24)))
    with_tasks = ("--tasks", files, "--min-recovery", 0.01)
    loaded = run(w4a16, *with_tasks, reference=reference)
    exact = loaded["logits"]
    waivers = (f"--allow={code}" for code in tiny.UNTRAINED)
    report = run(url, "--max-kl", 1, *waivers, *with_tasks, reference=reference)
    assert (report["exit_code"], skipped(report)) == (0, []), report["stdout"]
    assert {defect["code"] for defect in defects(report)} <= {*tiny.UNTRAINED}
    assert [statuses(report)[name] for name in CHECKS] == ["ran"] * len(CHECKS)
    logits, server = report["logits"], report["server"]
    assert (logits["is_exact"], logits["tokens"]) == (False, exact["tokens"])
    assert logits["kl_lower_bound"] < logits["kl_mean"] == pytest.approx(exact["kl_mean"], rel=0.3)
    assert (server["scoring"], server["root"]) == ("prompt_logprobs", str(w4a16.resolve()))
    assert logits["kl_rtn"] and logits["rtn"]["scheme"] == "int4/128 weights"
    assert len(report["tasks"]) == 3
    for served, own in zip(report["tasks"], loaded["tasks"], strict=True):
        # Batches differ, and so does their rounding.
        assert served["quantized"] == pytest.approx(own["quantized"], abs=0.1)
        assert served["reference"] == own["reference"]
    assert [row["reference"] > 0.6 for row in loaded["tasks"] if row["metric"] != "acc_norm"] == [
        True
    ] * 2
    assert KEY not in json.dumps(report)


def test_faults_on_a_cache_hit_and_in_a_batch_are_each_named(vllm, url):
    vllm[1].write_text("prefix-cache load")
    report = quantcheck.smoke(url, **short.KEYWORDS)
    fixes = {found.code: found.fix for found in report.findings if "blame" in found.evidence}
    named = fixes.keys() - {*tiny.UNTRAINED}
    assert named == {"prefix-cache-diverges", "load-diverges"}, report.to_dict()["server"]
    assert "--no-enable-prefix-caching" in fixes["prefix-cache-diverges"]


def test_a_wrong_key_gives_no_report(url, monkeypatch):
    monkeypatch.setenv("QUANTCHECK_API_KEY", "wrong")
    with pytest.raises(quantcheck.QuantcheckError, match="refused the key"):
        quantcheck.smoke(url, **short.KEYWORDS)
