"""`smoke URL`, against the statuses and fields of servers that are not vLLM. All on loopback."""

import itertools
import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantcheck._engines.openai.logprobs import read_steps
from quantcheck._engines.openai.replies import read_reply
from tests.checks.serving.test_misbehaving import PROSE, saying, smoke, text

pytestmark = pytest.mark.integration
FEW = ["Why?", "How?"]


def outcome(report):
    return report.verdict, [f.code for f in report.findings if f.severity != "info"]


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr("quantcheck._engines.openai.http._WAITS", (0,) * 6)


def drop():
    raise ConnectionError


TRANSIENT = {
    **{str(status): lambda status=status: (status, {}) for status in (408, 425, 502, 524, 529)},
    "a 500 that says it is busy": lambda: (500, {"error": {"message": "Overloaded"}}),
    "a gateway's page": lambda: (500, (b"<html>Oops</html>",)),
    "a 429 in a 200": lambda: (200, {"error": {"code": 429, "message": "Later."}}),
    "a dropped connection": drop,
}


@pytest.mark.parametrize("failure", TRANSIENT)
def test_a_busy_server_passes_and_one_that_stays_busy_is_inconclusive(server, failure):
    def now_and_then(request):
        return TRANSIENT[failure]() if request["number"] % 9 < 2 else text(PROSE)

    assert outcome(smoke(server(now_and_then), prompts=FEW)) == ("pass", [])
    always = server(lambda _: TRANSIENT[failure]())
    assert outcome(smoke(always, prompts=FEW)) == ("inconclusive", [])


@pytest.mark.parametrize("failure", [(500, {}), text("The", "abort")], ids=["500", "abort"])
def test_a_failure_that_does_not_come_again_only_warns(server, failure):
    url = server(lambda request: failure if request["number"] == 5 else text(PROSE))
    assert outcome(smoke(url, prompts=FEW)) == ("warn", ["engine-crash"])


@pytest.mark.parametrize(
    ("is_mid_request", "expected"),
    [(True, ("fail", ["engine-crash"])), (False, ("inconclusive", []))],
)
def test_a_server_that_goes_away_crashed_only_if_it_held_a_request(
    server, is_mid_request, expected
):
    def answer(request):
        # The serving checks go one at a time.
        if "Note" in json.dumps(request):
            server.stop()
            if is_mid_request:
                drop()
        return text(PROSE)

    assert outcome(smoke(server(answer), prompts=FEW)) == expected


@pytest.mark.parametrize("status", [500, 502])
def test_a_route_that_runs_no_model_is_not_held_against_it(server, status):
    for path, verdict in (("/version", "pass"), ("/v1/models", "inconclusive")):
        url = server(lambda _: text(PROSE), statuses={path: status})
        assert outcome(smoke(url, prompts=FEW)) == (verdict, [])


def test_a_broken_chat_route_does_not_pass_for_a_base_model(server):
    url = server(lambda request: (500, {}) if "messages" in request else text(PROSE))
    assert outcome(smoke(url, prompts=FEW)) == ("fail", ["engine-crash"])


OPTIONAL = ("seed", "temperature", "return_token_ids", "cache_salt", "cache_prompt")


@pytest.mark.parametrize(
    ("refused", "status"),
    [
        *(((field,), 400) for field in ("max_tokens", *OPTIONAL)),
        (("max_tokens", *OPTIONAL, "return_tokens_as_token_ids", "logprobs"), 422),
        (("seed",), 500),
    ],
    ids=str,
)
def test_only_the_fields_that_a_server_refuses_are_left_out(server, refused, status):
    taken = []

    def answer(request):
        if request.keys() & refused:
            return status, {"error": "No."}
        taken.append(request)
        return text(PROSE)

    assert outcome(smoke(server(answer), prompts=FEW)) == ("pass", [])
    assert set().union(*taken[-12:]) & {*OPTIONAL} == {*OPTIONAL} - {*refused}
    limit = "max_completion_tokens" if "max_tokens" in refused else "max_tokens"
    assert all(limit in request for request in taken)


def test_a_field_that_is_refused_only_later_is_left_out_then(server):
    def answer(request):
        is_refused = request["temperature"] and "seed" in request
        return (400, {"error": "A seed can't be sampled with."}) if is_refused else text(PROSE)

    assert outcome(smoke(server(answer), prompts=FEW)) == ("pass", [])


def test_content_may_be_a_list_of_parts(server):
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    parts = [thought, *({"type": "text", "text": half} for half in (PROSE[:9], PROSE[9:]))]
    report = smoke(server(lambda _: saying({"content": parts})), prompts=FEW)
    assert outcome(report) == ("pass", [])
    assert report.to_dict()["generations"][0]["quantized"]["text"] == f"<think>Hm.</think>{PROSE}"


def with_logprobs(own, others):
    """A reply of PROSE, with logprobs `own` for its words and `others` for the top tokens."""
    top = [{"token": f"t{rank}", "logprob": value} for rank, value in enumerate(others)]
    entries = [
        {"token": word, "logprob": value, "top_logprobs": top}
        for word, value in zip(PROSE.split(), itertools.cycle(own), strict=False)
    ]
    status, reply = text(PROSE)
    reply["choices"][0]["logprobs"] = {"content": entries}
    return status, reply


@pytest.mark.parametrize(
    ("own", "others"),
    [
        ([21.5], [19, 18, 17, 16, 15]),
        ([-80], [-82, -83, -84, -85, -86]),
        ([21.5], []),
        ([-0.1, -9999.0], [-3, -4, -5, -6, -7]),
        ([-0.01], [-5, -9999.0, -9999.0, None, -math.inf]),
    ],
    ids=["logits", "negative logits", "a logit alone", "-9999 for its own", "-9999 for others"],
)
def test_logits_and_tokens_with_zero_probability_are_no_fault(server, own, others):
    assert outcome(smoke(server(lambda _: with_logprobs(own, others)), prompts=FEW)) == ("pass", [])


def test_a_null_logprob_is_still_nan():
    assert math.isnan(read_reply(with_logprobs([None], [])[1], 8).answer.surprisal)


@given(st.lists(st.floats(-8, 8), min_size=2, max_size=20), st.floats(20, 500) | st.just(-200.0))
def test_logits_are_read_as_logprobs_with_the_same_differences(logits, shift):
    top = {f"t{rank}": logit + shift for rank, logit in enumerate(logits)}
    columns = {"tokens": ["t0"], "token_logprobs": [top["t0"]], "top_logprobs": [top]}
    (step,) = read_steps(columns)
    assert 0.49 < sum(map(math.exp, step.top.values())) < 1 + 1e-9
    assert step.top["t1"] - step.logprob == pytest.approx(logits[1] - logits[0], abs=1e-6)


@pytest.mark.parametrize("prompts", [None, FEW], ids=["built-in prompts", "the user's"])
@pytest.mark.parametrize("content", ["The", "Certainly!", "Rivers run to the", "你好"])
def test_a_server_that_answers_everything_in_a_few_words_fails(server, content, prompts):
    report = smoke(server(lambda _: text(content)), prompts=prompts)
    assert outcome(report) == ("fail", ["stops-early"])


def test_one_word_is_no_fault_where_the_user_asks_for_one(server):
    url = server(lambda request: text("Yes" if "yes or no" in json.dumps(request) else PROSE))
    report = smoke(url, prompts=[f"Is {number} odd, yes or no?" for number in range(8)])
    assert outcome(report) == ("pass", [])


@pytest.mark.parametrize("reason", ["content_filter", "SAFETY", "insufficient_system_resource"])
@pytest.mark.parametrize("seeds", [range(99), [1]], ids=["every answer", "one"])
def test_answers_that_a_server_keeps_back_are_no_pass(server, reason, seeds):
    url = server(lambda request: text("I", reason) if request["seed"] in seeds else text(PROSE))
    report = smoke(url, prompts=FEW)
    assert outcome(report) == ("inconclusive", [])
    assert reason.lower() in next(c.reason for c in report.checks if c.name == "generation")
