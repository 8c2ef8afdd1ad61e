"""`smoke URL`, against servers that misbehave. All on loopback."""

import json
import math
import random
import signal
import subprocess
import sys
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

import quantcheck
from quantcheck._checks.evidence import Evidence
from quantcheck._checks.serving.rules import assess_server
from quantcheck._engines.openai.http import ServerFailedError
from quantcheck._engines.openai.logprobs import read_steps
from quantcheck._engines.openai.replies import read_reply
from quantcheck._prompts.rows import Prompt
from quantcheck._schema.report import Model, Run
from quantcheck._schema.served import Served
from zoo.servers import free_port

pytestmark = pytest.mark.integration
KEY = "sk-not-for-printing"
PROSE = "Rivers run to the sea because water seeks the lowest ground that it can reach."


def smoke(url, **keywords):
    return quantcheck.smoke(url, preset="quick", progress=False, **keywords)


def saying(message, finish="stop"):
    return 200, {"choices": [{"message": message, "finish_reason": finish}]}


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_exclamation_marks_in_the_reasoning_field_fail(server, field):
    report = smoke(server(lambda _: saying({"content": None, field: "!" * 40}, "length")))
    assert [(finding.code, finding.severity) for finding in report.findings] == [
        ("repetition", "fail")
    ]
    assert "--dtype bfloat16" in report.findings[0].fix


def test_requests_go_several_at_once_within_a_bound_and_are_counted(server):
    together, open_, most = threading.Barrier(3, timeout=20), set(), []

    def answer(request):
        open_.add(request["number"])
        most.append(len(open_))
        if request["seed"] in (3, 4, 5):
            together.wait()
        open_.remove(request["number"])
        return saying({"content": "A fine answer."})

    report = smoke(server(answer))
    assert report.verdict == "pass"
    assert 3 <= max(most) <= 7
    # Two are for its list of models and its version.
    assert report.to_dict()["server"]["requests"] == len(most) + 2


def test_a_server_error_fails_without_echoing_the_key(server, monkeypatch):
    monkeypatch.setenv("QUANTCHECK_API_KEY", KEY)
    report = smoke(server(lambda headers: (500, {"error": headers["Authorization"]})))
    assert [finding.code for finding in report.findings] == ["engine-crash"]
    assert "Bearer ***" in report.findings[0].message
    assert KEY not in str(report) + json.dumps(report.to_dict())


def test_a_server_that_does_not_answer_in_time_is_inconclusive(server):
    released = threading.Event()
    report = smoke(server(lambda _: released.wait(20) and saying({})), model="m", timeout=0.2)
    released.set()
    assert (report.verdict, report.exit_code) == ("inconclusive", 2)


def test_what_is_not_a_server_gives_no_report(server):
    with pytest.raises(quantcheck.QuantcheckError, match="Can't reach"):
        smoke(f"http://127.0.0.1:{free_port()}")
    with pytest.raises(quantcheck.QuantcheckError, match="OpenAI-compatible"):
        smoke(server(lambda _: (200, ["hello"])))


def text(content, finish="stop"):
    return saying({"content": content}, finish)


def salad(request):
    draw = random.Random(request["seed"])
    return text(
        " ".join(draw.choices(["мир", "天気", "λόγος", "def", "];", "שלום"], k=30)), "length"
    )


def without_logprobs(status, message):
    return lambda request: (status, {"error": message}) if request.get("logprobs") else text(PROSE)


NAN = "Out of range float values are not JSON compliant: nan"
MODES = {
    "healthy": (lambda _: text(PROSE), "pass", []),
    "short answers": (lambda request: text("1111" if request["seed"] % 2 else PROSE), "pass", []),
    "busy": (lambda request: (429, {}) if request["number"] % 3 == 0 else text(PROSE), "pass", []),
    "marks, then a stop": (lambda _: text("!" * 128), "fail", ["repetition"]),
    "marks, then words": (lambda _: text("!" * 60 + " Thank you."), "fail", ["repetition"]),
    "four marks": (lambda _: text("!!!!", "length"), "fail", ["repetition"]),
    "a loop with no reason": (lambda _: text("and then " * 30, None), "fail", ["repetition"]),
    "some stuck": (
        lambda request: text("!" * 99 if request["seed"] % 5 < 2 else PROSE),
        "fail",
        ["repetition"],
    ),
    "one stuck": (
        lambda request: text(
            "the " * 30 if (request["seed"], request["temperature"]) == (4, 0) else PROSE
        ),
        "warn",
        ["repetition"],
    ),
    "salad with no usage": (salad, "fail", ["word-salad"]),
    "invisible": (lambda _: text("\u200b\u2060\ufeff\u3164"), "fail", ["empty-output"]),
    "aborted": (lambda _: text("The", "abort"), "fail", ["engine-crash"]),
    "an error in a 200": (lambda _: (200, {"error": "dead"}), "fail", ["engine-crash"]),
    "one error": (
        lambda request: (500, {}) if request["seed"] == 7 else text(PROSE),
        "fail",
        ["engine-crash"],
    ),
    "NaN logprobs": (without_logprobs(500, NAN), "fail", ["non-finite"]),
    "NaN logprobs as a 400": (without_logprobs(400, NAN), "fail", ["non-finite"]),
    "logprobs fail": (without_logprobs(500, "oops"), "warn", ["engine-crash"]),
    "no logprobs": (without_logprobs(400, "unsupported"), "pass", ["not-checked"]),
    "never ready": (lambda _: (503, {}), "inconclusive", []),
}


@pytest.mark.parametrize("mode", MODES)
def test_a_server_is_judged_by_its_text_and_its_errors(server, mode):
    answer, verdict, found = MODES[mode]
    report = smoke(server(answer), allow="generation")
    assert (report.verdict, [finding.code for finding in report.findings]) == (verdict, found), (
        report
    )


@pytest.mark.parametrize(
    "mode", ["marks, then a stop", "a loop with no reason", "salad with no usage"]
)
def test_one_prompt_is_enough(server, mode):
    assert smoke(server(MODES[mode][0]), prompts=["Why?"]).verdict == "fail"


def test_lone_surrogates_stay_text(server, tmp_path):
    def answer(request):
        return (500, {"error": "\ud800"}) if request["seed"] == 5 else text(PROSE + "\udfff")

    outputs = {name: tmp_path / name for name in ("json", "html", "markdown")}
    report = smoke(server(answer, model="m\ud83d"), **outputs)
    assert quantcheck.load_report(outputs["json"]).run.quantized.revision == "m\ufffd"
    assert report.to_dict()["generations"][0]["quantized"]["text"] == PROSE + "\ufffd"


@pytest.fixture
def dripping(server):
    """A server that sends a space now and then until the test ends, and says when it has begun."""
    begun, ended = threading.Event(), threading.Event()

    def drip():
        begun.set()
        while not ended.wait(0.05):
            yield b" "

    yield server(lambda _: (200, drip())), begun
    ended.set()


def test_the_timeout_bounds_a_whole_request(dripping):
    report = smoke(dripping[0], timeout=0.5)
    assert report.verdict == "inconclusive"
    assert "no answer in 0.5 seconds" in str(report)


def test_ctrl_c_does_not_wait_for_the_server(dripping):
    url, begun = dripping
    command = [sys.executable, "-m", "quantcheck", "smoke", url]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, preexec_fn=lambda: signal.signal(2, signal.SIG_DFL)
    ) as run:
        assert begun.wait(60)
        run.send_signal(signal.SIGINT)
        assert b"Traceback" not in run.communicate(timeout=60)[1]
    assert run.returncode == 130


LEAVES = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=9)
)
KEYS = "message content text reasoning tool_calls function name arguments logprobs logprob usage"
JSON = st.recursive(
    LEAVES,
    lambda children: (
        st.lists(children, max_size=2)
        | st.dictionaries(st.sampled_from(KEYS.split()), children, max_size=3)
    ),
    max_leaves=6,
)
MESSAGE = st.fixed_dictionaries(
    {}, optional=dict.fromkeys(("content", "reasoning", "tool_calls"), JSON)
)
LOGPROBS = st.fixed_dictionaries({"token_logprobs": st.lists(LEAVES, max_size=3)})
CHOICE = st.fixed_dictionaries(
    {"message": MESSAGE | JSON}, optional={"logprobs": LOGPROBS | JSON, "finish_reason": JSON}
)
USAGE = st.fixed_dictionaries({"completion_tokens": LEAVES})


@given(JSON | st.fixed_dictionaries({"choices": st.tuples(CHOICE), "usage": USAGE | JSON}))
def test_any_reply_is_an_answer_that_can_be_judged_or_a_clear_error(reply):
    try:
        answer = read_reply(reply, 8).answer
    except (quantcheck.QuantcheckError, ServerFailedError):
        return
    seen = Served.model_validate_json(Served(asked=1, answers=[answer]).model_dump_json())
    run = Run(quantcheck="", created="", quantized=Model(source=""), engine="server")
    evidence = Evidence("smoke", run, prompts=[Prompt(kind="text", text="Hi")], served=seen)
    found = [problem.code for problem in assess_server(evidence).problems]
    assert ("non-finite" in found) == (not math.isfinite(answer.surprisal))


def images_in(request):
    return json.dumps(request.get("messages")).count("data:image/")


@pytest.mark.parametrize("most", [0, 1, 2])
def test_a_server_gets_as_many_images_as_it_takes(server, most):
    def answer(request):
        if images_in(request) > most:
            return 400, {"error": {"message": f"At most {most} image(s) may be provided."}}
        return saying({"content": PROSE})

    report = smoke(server(answer))
    assert report.verdict == "pass", report
    assert max(len(prompt["images"]) for prompt in report.to_dict()["prompts"]) == most


@pytest.mark.parametrize(
    ("reply", "code"),
    [(saying({"content": "!" * 40}, "length"), "repetition"), ((500, {}), "engine-crash")],
)
def test_a_server_that_is_broken_only_on_images_fails(server, reply, code):
    report = smoke(
        server(lambda request: reply if images_in(request) else saying({"content": PROSE}))
    )
    assert [(finding.code, finding.severity) for finding in report.findings] == [(code, "fail")]


def only_when(condition):
    seen = set()

    def answer(request):
        asked = json.dumps(request.get("messages") or request["prompt"])
        is_known = asked in seen and len(asked) > 500
        seen.add(asked)
        holds = {
            "prefix-cache": is_known and request.get("cache_prompt"),
            "later-turn": len(request.get("messages", ())) == 3 and "Note" in asked,
            "long-prompt": len(asked) > 2500 and not images_in(request),
        }
        return text("!" * 8, "length") if holds[condition] else text(PROSE)

    return answer


@pytest.mark.parametrize("condition", ["prefix-cache", "later-turn", "long-prompt"])
def test_garbage_under_one_condition_is_named_from_text_alone(server, condition):
    report = smoke(server(only_when(condition)))
    assert [(finding.code, finding.severity) for finding in report.findings] == [
        (f"{condition}-diverges", "fail")
    ]
    assert "Serve with --" in report.findings[0].fix


def test_a_crash_in_a_serving_check_names_the_check(server):
    def answer(request):
        return (500, {}) if len(request.get("prompt", "")) > 2500 else text(PROSE)

    (finding,) = smoke(server(answer)).findings
    assert (finding.code, "long-prompt" in finding.message) == ("engine-crash", True)


def test_a_short_context_and_a_refusal_of_other_fields_are_no_fault(server):
    def answer(request):
        is_refused = "return_token_ids" in request or len(json.dumps(request)) > 1200
        return (400, {"error": "No."}) if is_refused else text(PROSE)

    report = smoke(server(answer))
    assert (report.verdict, report.findings) == ("pass", [])
    assert {check.status for check in report.checks if check.name in ("load", "long-prompt")} == {
        "ran"
    }


ENTRY = st.fixed_dictionaries({}, optional=dict.fromkeys(("token", "logprob", "id"), LEAVES))
TOP = st.dictionaries(st.text(max_size=3) | st.just("token_id:7"), LEAVES, max_size=3)
LAYOUTS = st.fixed_dictionaries(
    {},
    optional={
        "content": st.lists(
            ENTRY | ENTRY.map(lambda entry: entry | {"top_logprobs": [entry]}), max_size=2
        ),
        "tokens": st.lists(st.text(max_size=3), max_size=2),
        "token_logprobs": st.lists(st.floats(), max_size=2),
        "top_logprobs": st.lists(st.none() | TOP, max_size=2),
    },
)


@given(LAYOUTS | JSON)
def test_any_logprobs_are_read_as_valid_ones_or_left_out(logprobs):
    for step in read_steps(logprobs):
        assert all(math.isnan(logprob) or -9000 <= logprob <= 0 for logprob in step.top.values())
