"""SmolLM2 in a real `vllm serve` on loopback, directly and through proxies that offer less."""

import json
from contextlib import nullcontext

import httpx
import pytest

import quantcheck
from quantcheck._checks.serving import SERVING_CHECKS
from zoo import servers, short, store, warm

pytestmark = pytest.mark.long
KEY = "sk-not-for-printing"
_VLLMS_OWN = ("return_token_ids", "return_tokens_as_token_ids", "cache_salt", "cache_prompt")


@pytest.fixture(scope="module")
def exact(run, small):
    return run(small["w8a8"])["logits"]


@pytest.fixture(scope="module")
def recording(quickly, short_flags, exact, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served") / "recording"
    quickly("record", store.MODEL, "--out", folder, *short_flags)
    return folder


@pytest.fixture(scope="module")
def vllm(small, recording):
    with servers.vllm(small["w8a8"], "--api-key", KEY) as url:
        yield url


@pytest.fixture
def url(vllm, monkeypatch):
    monkeypatch.setenv("QUANTCHECK_API_KEY", KEY)
    return vllm


@pytest.fixture
def through(server, url, monkeypatch):
    """A proxy that drops some fields of each request, or changes it. No serving check is run."""
    monkeypatch.setattr("quantcheck._checks.serving.workflow.check_conditions", lambda *_: None)
    headers = {"Authorization": f"Bearer {KEY}"}
    model = httpx.get(f"{url}/v1/models", headers=headers).json()["data"][0]["id"]

    def start(*dropped, change=lambda body: body):
        def answer(request):
            body = change({key: value for key, value in request.items() if key not in dropped})
            reply = httpx.post(url + request["path"], json=body, headers=headers, timeout=120)
            return reply.status_code, reply.json()

        return server(answer, model)

    return start


def statuses(report):
    return {check.name: check.status for check in report.checks}


def test_the_estimate_is_near_exact_kl_and_every_serving_check_runs(recording, url, exact, small):
    report = quantcheck.compare(recording, url, max_kl=1, progress=False)
    assert report.verdict == "pass", report
    logits, facts = report.logits, report.to_dict()["server"]
    assert (logits.is_exact, exact["is_exact"], logits.tokens) == (False, True, exact["tokens"])
    assert logits.kl_lower_bound < logits.kl_mean == pytest.approx(exact["kl_mean"], rel=0.3)
    assert logits.perplexity_reference == pytest.approx(exact["perplexity_reference"], rel=0.01)
    assert logits.entropy_quantized == pytest.approx(exact["entropy_quantized"], rel=0.1)
    assert (facts["scoring"], facts["root"]) == ("prompt_logprobs", str(small["w8a8"].resolve()))
    assert report.run.version == facts["version"] != ""
    for name in ("prompt", "answers", *SERVING_CHECKS):
        assert statuses(report)[name] == "ran"
    assert "estimated" in str(report)
    assert KEY not in json.dumps(report.to_dict())
    assert report.judged(max_kl=1e-4).verdict == "fail"


def test_echo_with_tokens_as_text_gives_the_same_estimate(recording, through, exact):
    report = quantcheck.compare(recording, through("prompt_logprobs", *_VLLMS_OWN), progress=False)
    assert (report.to_dict()["server"]["scoring"], report.logits.tokens) == (
        "echo",
        exact["tokens"],
    )
    assert report.logits.kl_mean == pytest.approx(exact["kl_mean"], rel=0.3)


def test_generated_logprobs_are_scored_by_a_live_reference_or_while_a_recording_agrees(
    recording, through
):
    proxy = through("prompt_logprobs", "echo", *_VLLMS_OWN)
    with warm.forking() if warm.can_fork() else nullcontext():
        live = quantcheck.compare(store.MODEL, proxy, **short.KEYWORDS)
    recorded = quantcheck.compare(recording, proxy, progress=False)
    assert {report.to_dict()["server"]["scoring"] for report in (live, recorded)} == {"generated"}
    assert 2 <= recorded.logits.tokens <= live.logits.tokens == 16
    shared = recorded.tokens.merge(live.tokens, on=["prompt", "position"])
    assert list(shared.kl_x) == pytest.approx(list(shared.kl_y), abs=0.02)
    assert 0 < live.logits.kl_mean < 0.3


def test_text_alone_gives_greedy_agreement_and_no_pass(recording, through):
    proxy = through("prompt_logprobs", "echo", "logprobs", "top_logprobs")
    report = quantcheck.compare(recording, proxy, progress=False)
    assert (report.verdict, report.logits) == ("inconclusive", None)
    assert report.to_dict()["server"]["shared_start"] > 0
    assert "KL, top-1 and perplexity were not measured" in " ".join(str(report).split())


@pytest.mark.parametrize("dropped", [(), _VLLMS_OWN], ids=["by ids", "by counts"])
def test_another_template_is_seen(recording, through, dropped):
    def change(body):
        return body | ({"add_generation_prompt": False} if "messages" in body else {})

    report = quantcheck.compare(recording, through(*dropped, change=change), progress=False)
    assert (report.verdict, report.findings[0].code) == ("fail", "prompt-drift")


def test_engine_flags_are_refused_for_a_server(recording):
    with pytest.raises(quantcheck.QuantcheckError, match="already running"):
        quantcheck.compare(recording, "http://127.0.0.1:1", dtype="float16")
