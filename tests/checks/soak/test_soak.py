"""`--soak`, on scripted servers on loopback."""

import gc
import json
import os
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from pathlib import Path

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import quantcheck
from quantcheck._checks.soak.workflow import _Soak
from quantcheck._metrics.statistics import rate_bound, rate_test
from tests.checks.agent_server import PROSE, AgentServer, outcome, smoke

pytestmark = pytest.mark.integration
LOOP = "and then it went round, " * 9


def number(request):
    """A request's number in the soak, or -1 for one of the other checks."""
    return int(request.get("user", "soak--1").removeprefix("soak-"))


def in_soak(request):
    return number(request) >= 0


def saying(text, when):
    bad = {"content": text, "tool_calls": []}
    return AgentServer(change=lambda message, request: message | bad if when(request) else message)


def test_a_healthy_soak_is_mixed_and_bounds_the_rate(server, capsys):
    script = AgentServer()
    report = quantcheck.smoke(server(script), preset="quick", soak=300)
    soak, sent = report.to_dict()["soak"], script.requests[-300:]
    assert (outcome(report), soak["sent"], soak["rate"]) == (("pass", []), 300, 0)
    assert soak["rate_bound"] == pytest.approx(3 / (300 - soak["cancelled"]), rel=0.01)
    assert sorted(map(number, sent)) == list(range(300))
    assert soak["cancelled"] > 5
    assert not any("seed" in request for request in sent)
    for key in ("stream", "temperature", "tools", "response_format"):
        assert {bool(request.get(key)) for request in sent} == {True, False}
    starts = [request["messages"][0] for request in sent if "For reference" in str(request)]
    assert len({str(start)[:70] for start in starts}) < len(starts) / 3
    assert "soak, 150 of 300 requests, 0 bad" in capsys.readouterr().err
    assert "--soak" in report.run.command


def test_rare_garbage_fails_with_its_rate_and_can_be_sent_again(server):
    url = server(saying("!" * 128, lambda request: in_soak(request) and number(request) % 50 == 49))
    report = smoke(url, soak=300)
    soak = report.to_dict()["soak"]
    assert (outcome(report), soak["garbage"]) == (("fail", ["soak-garbage"]), 6)
    assert soak["rate"] < soak["rate_bound"] < 0.05
    assert f"{soak['rate']:.2%}" in report.findings[0].message
    saved = Path(soak["saved"])
    assert saved.stat().st_mode & 0o077 == 0
    for row in map(json.loads, saved.read_text().splitlines()):
        again = httpx.post(url.removesuffix("/v1") + row["url"], json=row["body"])
        assert "!!!!!" in again.text
    assert smoke(url, prompts=saved).run.prompts["count"] == 6


@pytest.mark.parametrize("text", ["!" * 128, "мир 天気 λόγος שלום " * 2, "\ufffd\x00 " * 20])
def test_one_reply_of_garbage_fails(server, text):
    report = smoke(server(saying(text, lambda request: number(request) == 77)), soak=80)
    assert outcome(report) == ("fail", ["soak-garbage"])


def test_loops_that_the_model_has_without_load_are_no_fault(server):
    script = saying(LOOP, lambda request: in_soak(request) and number(request) % 8 == 0)
    report = smoke(server(script), soak=300)
    assert outcome(report) == ("pass", [])
    assert report.to_dict()["soak"]["loops"] > 20


@pytest.mark.parametrize(("alone_too", "verdict"), [(False, "fail"), (True, "pass")])
def test_loops_are_held_to_their_rate_without_load(server, alone_too, verdict):
    seen = set()

    def loops(request):
        is_first, own = number(request) not in seen, number(request)
        seen.add(own)
        return in_soak(request) and (own % 8 == 0 if is_first else alone_too and own % 8 == 1)

    report = smoke(server(saying(LOOP, loops)), soak=300)
    assert outcome(report) == (verdict, ["soak-loops"] if verdict == "fail" else [])
    assert report.to_dict()["soak"]["control"] > 50


def test_a_server_that_load_leaves_looping_fails(server):
    broken = threading.Event()

    def loops(request):
        return (in_soak(request) and broken.set()) or broken.is_set()

    assert outcome(smoke(server(saying(LOOP, loops)), soak=200)) == ("fail", ["soak-loops"])


def test_errors_count_as_bad_and_a_server_that_goes_away_is_no_pass(server):
    script = AgentServer()
    report = smoke(server(lambda one: (500, {}) if number(one) == 60 else script(one)), soak=80)
    assert (outcome(report), report.to_dict()["soak"]["errors"]) == (("fail", ["engine-crash"]), 1)
    busy = server(lambda request: (503, {}) if in_soak(request) else script(request))
    report = smoke(busy, soak=200)
    assert report.verdict == "inconclusive"
    assert "of 200 requests" in next(one.reason for one in report.checks if one.name == "soak")


def test_ctrl_c_gives_the_report_so_far(server, tmp_path):
    script, begun = AgentServer(), threading.Event()

    def answer(request):
        if number(request) > 100:
            begun.set()
            time.sleep(0.2)
        return script(request)

    path, policy = tmp_path / "report.json", tmp_path / "quantcheck.toml"
    policy.write_text("soak = 100_000\npreset = 'quick'")
    command = [sys.executable, "-m", "quantcheck", "smoke", server(answer), "--json", path]
    with subprocess.Popen(
        [*command, "--config", policy],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(2, signal.SIG_DFL),
    ) as run:
        assert begun.wait(60)
        run.send_signal(signal.SIGINT)
        printed = run.communicate(timeout=60)[0]
    assert (run.returncode, "Traceback" in printed) == (2, False)
    assert "interrupted" in printed
    assert 50 < json.loads(path.read_text())["soak"]["sent"] < 100_000


def test_nothing_is_kept_for_each_request(server, monkeypatch):
    reply = {"choices": [{"message": {"content": PROSE * 20}, "finish_reason": "stop"}]}
    held, count = {}, _Soak._send_and_count

    async def measuring(soak, number):
        await count(soak, number)
        if number == 0:
            tracemalloc.start()
        elif number in (60, 260):
            gc.collect()
            held[number] = tracemalloc.get_traced_memory()[0]

    monkeypatch.setattr(_Soak, "_send_and_count", measuring)
    monkeypatch.setattr("quantcheck._checks.soak.workflow.AT_ONCE", 1)
    monkeypatch.setattr(_Soak, "without_load", lambda _: tracemalloc.stop())
    smoke(server(lambda _: (200, reply)), soak=261, prompts=["Why?"])
    # One reply is over 1,700 bytes.
    assert held[260] - held[60] < 200 * 300


@pytest.mark.parametrize(
    ("target", "count", "cause"), [("url", 0, "--soak 0"), ("model", 5, "a URL")]
)
def test_a_soak_that_cannot_be_run_is_refused(command, target, count, cause):
    target = "http://127.0.0.1:1" if target == "url" else target
    code, printed = command("smoke", target, "--soak", count, "--config", os.devnull)
    assert (code, cause in printed) == (2, True), printed


COUNTS = st.tuples(st.integers(0, 400), st.integers(1, 400)).map(
    lambda pair: (min(pair), max(pair))
)


@given(COUNTS, COUNTS)
def test_the_rates_statistics_are_scipys(loaded, alone):
    table = [[events, trials - events] for events, trials in (loaded, alone)]
    expected = stats.fisher_exact(table, alternative="greater").pvalue
    assert rate_test(*loaded, *alone) == pytest.approx(expected, rel=1e-6, abs=1e-12)
    interval = stats.binomtest(*loaded, alternative="less").proportion_ci()
    assert rate_bound(*loaded) == pytest.approx(interval.high, rel=1e-6)
