"""Streamed answers against unstreamed ones, on scripted servers on loopback."""

import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantcheck._engines.openai.http import RefusedError, ServerFailedError
from quantcheck._engines.openai.replies import read_reply
from quantcheck._engines.openai.streams import StreamedReply
from tests.checks.agent_server import PROSE, AgentServer, Events, outcome, smoke, thoughts
from tests.checks.serving.test_misbehaving import JSON

pytestmark = pytest.mark.integration


def status(report):
    return next(check for check in report.checks if check.name == "stream")


def replacing(old, new):
    return lambda deltas, _: json.loads(json.dumps(deltas, ensure_ascii=False).replace(old, new))


FAULTS = {
    "text is lost": lambda deltas, _: [one for n, one in enumerate(deltas) if n % 3 != 1],
    "the last chunk is lost": lambda deltas, _: deltas[:-1],
    "a chunk comes twice": lambda deltas, _: [deltas[0], *deltas],
    "calls are lost": lambda deltas, _: [one for one in deltas if "tool_calls" not in one],
    "an argument changes": replacing("Lima", "Lim"),
    "a call's name changes": replacing("get_weather", "get"),
    "a character is broken": replacing("é", "\ufffd\ufffd"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_stream_that_differs_fails(server, fault):
    report = smoke(server(AgentServer(change_deltas=FAULTS[fault])))
    assert outcome(report) == ("fail", ["stream-diverges"])
    assert report.to_dict()["streaming"]["diverging"] > 0


def test_a_healthy_stream_passes_in_one_round(server):
    script = AgentServer()
    report = smoke(server(script))
    row = report.to_dict()["streaming"]
    assert (outcome(report), status(report).status) == (("pass", []), "ran")
    assert row["repeatable"] == row["prompts"] >= 4
    # One more asks whether it streams at all.
    assert sum(bool(request.get("stream")) for request in script.requests) == row["prompts"] + 1
    assert "0 of" in str(report)


def test_white_space_around_parts_and_in_arguments_is_no_fault(server):
    def respaced(deltas, request):
        return [{"content": "\n\n"}, *replacing(": ", ":")(deltas, request), {"content": "\n"}]

    assert outcome(smoke(server(AgentServer(change_deltas=respaced)))) == ("pass", [])


def wandering(seed, chance):
    """Answers that take another word now and then, as greedy decoding does on a GPU."""
    draw = random.Random(seed)

    def change(message, _):
        words = [
            word.upper() if number > 5 and draw.random() < chance else word
            for number, word in enumerate((message["content"] or "").split())
        ]
        return message | {"content": " ".join(words)}

    return change


@pytest.mark.parametrize(("seed", "chance"), [*enumerate([0.02, 0.05, 0.1, 0.5])])
def test_nondeterminism_is_no_fault_and_hides_none(server, seed, chance):
    assert outcome(smoke(server(AgentServer(change=wandering(seed, chance))))) == ("pass", [])
    lossy = AgentServer(change=wandering(seed, chance), change_deltas=FAULTS["text is lost"])
    assert outcome(smoke(server(lossy), prompts=["Why?"])) == ("fail", ["stream-diverges"])


def test_one_broken_character_is_enough_unless_the_model_wrote_it(server):
    spoiled = iter([False, True])

    def once(deltas, request):
        return FAULTS["a character is broken"](deltas, request) if next(spoiled, False) else deltas

    report = smoke(server(AgentServer(change_deltas=once)), prompts=["Why?"])
    assert outcome(report) == ("fail", ["stream-diverges"])
    own = AgentServer(change=lambda message, _: message | {"content": f"{PROSE}\ufffd."})
    assert outcome(smoke(server(own), prompts=["Why?"])) == ("pass", [])


def test_content_that_is_streamed_as_reasoning_fails(server):
    script = AgentServer(lambda _: thoughts(300), change_deltas=replacing("content", "reasoning"))
    report = smoke(server(script), "standard")
    assert outcome(report) == ("fail", ["stream-diverges"])


@pytest.mark.parametrize("reply", [(400, {"error": "No."}), (500, {"error": "Unsupported."}), None])
def test_a_server_that_does_not_stream_is_not_held_to_it(server, reply):
    script = AgentServer()
    url = server(
        lambda request: (request.get("stream") and reply) or script(request | {"stream": 0})
    )
    report = smoke(url)
    assert (outcome(report), status(report).status) == (("pass", []), "not-applicable")


@pytest.mark.parametrize("chunk", [{"error": {"message": "It broke."}}, ["not a chunk"]], ids=str)
def test_an_error_inside_a_stream_is_the_servers_failure(server, chunk):
    script = AgentServer()
    url = server(
        lambda request: (200, Events([chunk])) if request.get("stream") else script(request)
    )
    assert outcome(smoke(url)) == ("fail", ["engine-crash"])


def test_a_key_that_a_server_repeats_stays_out_of_the_finding(server, monkeypatch):
    monkeypatch.setenv("QUANTCHECK_API_KEY", key := "sk-not-for-printing-at-all")
    script = AgentServer(
        change=lambda message, _: message | {"content": f"{key} {PROSE}"},
        change_deltas=lambda deltas, _: [*deltas[:6], *deltas[7:]],
    )
    report = smoke(server(script), prompts=["Why?"])
    assert outcome(report) == ("fail", ["stream-diverges"])
    assert key[-8:] not in json.dumps(report.to_dict())


@given(st.text(min_size=1), st.lists(st.integers(0, 30), max_size=6))
def test_a_text_is_put_together_however_it_is_cut(text, cuts):
    streamed, edges = StreamedReply(), [0, *sorted(cuts), None]
    for start, stop in zip(edges, edges[1:], strict=False):  # noqa: RUF007
        call = {"index": 0, "function": {"arguments": text[start:stop]}}
        streamed.add({"choices": [{"delta": {"content": text[start:stop], "tool_calls": [call]}}]})
    assert read_reply(streamed.whole, 8).parts == ("", text, [("", text)])


@given(
    st.lists(
        JSON | st.fixed_dictionaries({"choices": st.tuples(st.fixed_dictionaries({"delta": JSON}))})
    )
)
def test_any_chunks_give_an_answer_or_a_clear_error(chunks):
    streamed = StreamedReply()
    try:
        for chunk in chunks:
            streamed.add(chunk)
        assert isinstance(read_reply(streamed.whole, 8).answer.text, str)
    except (ValueError, RefusedError, ServerFailedError):
        assert chunks
