"""Tool calls and reasoning on scripted servers, with no reference. All on loopback."""

import json

import pytest

from quantcheck._options.presets import PRESETS
from tests.checks.agent_server import PROSE, AgentServer, outcome, smoke, thoughts

pytestmark = pytest.mark.integration
LIMIT = PRESETS["standard"].reasoning_tokens


def kinds(report):
    return set(report.prompts.kind)


def test_every_kind_of_traffic_is_sent_and_a_healthy_server_passes(server):
    script = AgentServer()
    report = smoke(server(script), "standard")
    assert (report.verdict, report.findings) == ("pass", [])
    assert kinds(report) >= {"tool-call", "parallel-calls", "agent", "json-schema", "coding"}
    assert sum(kind.startswith("script-") for kind in kinds(report)) == 15
    rows = {row["name"]: row["quantized_sound"] for row in report.to_dict()["behaviours"]}
    assert rows["tool calls that parse"] == 5
    # It does not think, so only the reasoning prompts get the longer limit.
    assert [one["max_tokens"] for one in script.requests if one["max_tokens"] > 128] == [LIMIT] * 4


def test_a_users_own_prompts_replace_the_traffic(server):
    assert kinds(smoke(server(AgentServer()), prompts=["Why?"])) <= {"chat", "image"}


LAYOUTS = {
    "hermes": "<tool_call>{call}</tool_call>",
    "bare JSON": "[{call}]",
    "one that is not known": '<invoke name="{name}"><city>Lima</city></invoke>',
    "swallowed": "",
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_call_that_the_parser_misses_fails(server, layout):
    def as_text(message, _):
        for call in message.pop("tool_calls", ()):
            function = call["function"]
            message["content"] = LAYOUTS[layout].format(call=json.dumps(function), **function)
        return message

    report = smoke(server(AgentServer(change=as_text)))
    assert outcome(report) == ("fail", ["broken-tool-calls"])
    assert "--tool-call-parser" in report.findings[0].fix


def test_talking_about_a_tool_is_no_call(server):
    chatty = {"content": "I could use get_weather or track_order, if you like.", "tool_calls": []}
    script = AgentServer(change=lambda message, one: chatty if one.get("tools") else message)
    assert outcome(smoke(server(script))) == ("pass", [])


def test_a_template_that_drops_tool_results_fails(server):
    assert outcome(smoke(server(AgentServer(drops_results=True)))) == (
        "fail",
        ["tool-results-lost"],
    )


REFUSALS = {
    "400": ("tools", (400, {"error": "auto tool choice requires --enable-auto-tool-choice"})),
    "500": ("tools", (500, {"error": "tools param requires --jinja flag"})),
    "template arguments": ("chat_template_kwargs", (400, {"error": "Unknown field."})),
    "a schema": ("response_format", (400, {"error": "Unknown field."})),
}


@pytest.mark.parametrize("refusal", REFUSALS)
def test_what_a_server_refuses_is_left_out(server, refusal):
    (field, reply), script = REFUSALS[refusal], AgentServer()
    report = smoke(server(lambda request: reply if field in request else script(request)))
    assert outcome(report) == ("pass", [])
    assert ("tool-call" in kinds(report)) == (field != "tools")
    assert ("--enable-auto-tool-choice" in str(report.to_dict()["findings"])) == (field == "tools")


def test_tools_are_not_sent_to_a_template_that_ignores_them(server):
    script = AgentServer(drops_results=True)
    report = smoke(server(lambda request: script(request | {"tools": None})))
    assert (outcome(report), "tool-call" in kinds(report)) == (("pass", []), False)


def test_a_count_that_never_changes_says_nothing_of_the_template(server):
    script = AgentServer()

    def answer(request):
        status, reply = script(request | {"stream": False})
        return status, reply | {"usage": reply["usage"] | {"prompt_tokens": 10}}

    report = smoke(server(answer))
    assert (outcome(report), "agent" in kinds(report)) == (("pass", []), True)


def test_a_server_that_crashes_on_tools_fails(server):
    script = AgentServer()
    url = server(lambda request: (500, {}) if "tools" in request else script(request))
    assert outcome(smoke(url)) == ("fail", ["engine-crash"])


def test_json_that_breaks_a_schema_the_server_took_warns(server):
    bad = {"content": '{"name": 36}'}
    script = AgentServer(change=lambda message, one: bad if "response_format" in one else message)
    assert outcome(smoke(server(script))) == ("warn", ["broken-json"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ก" * 60, ("pass", [])),
        ("\ufffd \ufffd ก", ("pass", [])),
        ("!" * 60, ("warn", ["repetition"])),
    ],
)
def test_with_no_reference_a_poor_answer_in_another_script_is_no_fault_and_bangs_warn(
    server, text, expected
):
    def change(message, request):
        asked = request.get("messages", [{}])[-1].get("content", "")
        is_script = isinstance(asked, str) and not any(map(str.isascii, asked[:2] or "a"))
        return {"content": text} if is_script and asked[0] != "¿" else message

    assert outcome(smoke(server(AgentServer(change=change)))) == expected


def test_only_reasoning_gets_the_longer_limit_and_only_from_standard_on(server):
    script = AgentServer(lambda request: thoughts(900, request["seed"]))
    report = smoke(server(script), "standard")
    assert (report.verdict, report.findings) == ("pass", [])
    rows = report.to_dict()
    finished = {
        rows["prompts"][one["prompt"]]["kind"]
        for one in rows["generations"]
        if one["quantized"]["stopped"]
    }
    assert finished == {"reasoning", "tool-call", "parallel-calls", "agent", "json-schema"}
    assert sum(request["max_tokens"] == LIMIT for request in script.requests) == 13

    script.requests.clear()
    report = smoke(server(script))
    assert max(request["max_tokens"] for request in script.requests) == 40
    assert "No tool call was checked" in report.findings[0].message


def stops_inside(message, request):
    return {"reasoning": message["reasoning"], "content": None} if message["reasoning"] else message


REASONING_FAULTS = {
    "a late loop": (lambda _: thoughts(2500) + " Wait, let me check that." * 999, "repetition"),
    "a loop of paragraphs": (lambda _: f"{thoughts(150)} " * 99, "repetition"),
    "bangs after a while": (lambda _: thoughts(600) + " !" * 9999, "repetition"),
}


@pytest.mark.parametrize("fault", REASONING_FAULTS)
def test_a_loop_far_into_the_reasoning_fails(server, fault):
    think, code = REASONING_FAULTS[fault]
    report = smoke(server(AgentServer(think)), "standard")
    assert outcome(report) == ("fail", [code])
    assert f"{LIMIT:,} tokens" in report.findings[0].message


@pytest.mark.parametrize(("words", "preset"), [(900, "standard"), (9, "quick")])
def test_answers_that_end_inside_their_thinking_fail(server, words, preset):
    report = smoke(server(AgentServer(lambda _: thoughts(words), stops_inside)), preset)
    assert outcome(report) == ("fail", ["unclosed-thinking"])


@pytest.mark.parametrize(("seeds", "verdict"), [(1, "fail"), (4, "pass")], ids=["all", "one"])
def test_with_no_thinking_to_be_seen_only_loops_in_every_long_answer_fail(server, seeds, verdict):
    def change(message, request):
        loops = request["max_tokens"] == LIMIT and request["seed"] % seeds == 0
        return {"content": "Let me check that again. " * 99} if loops else message

    assert smoke(server(AgentServer(change=change)), "standard").verdict == verdict


def test_with_no_reference_thinking_that_goes_on_and_on_warns(server):
    report = smoke(server(AgentServer(lambda _: thoughts(2 * LIMIT))), "standard")
    assert outcome(report) == ("warn", ["unclosed-thinking"])


def test_the_longer_limit_is_cut_to_a_context_that_the_server_does_not_give(server):
    report = smoke(server(AgentServer(lambda _: thoughts(600), context=1500)), "standard")
    assert (report.verdict, report.findings) == ("pass", [])
    assert PROSE in report.generations.query("sampled").quantized.iloc[-1]
