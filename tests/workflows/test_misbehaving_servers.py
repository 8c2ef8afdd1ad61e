"""`smoke URL`, against servers that misbehave. All on loopback."""

import itertools
import json
import math
import random
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import given
from hypothesis import strategies as st

import quantcheck
from quantcheck._diagnosis import served
from quantcheck._engines.server.http import Connection, ServerFailedError
from quantcheck._engines.server.replies import read_answer
from quantcheck._prompts.rows import Prompt
from quantcheck._schema.measurements import Served
from tests.workflows.test_smoke_server import KEY, free_port, smoke

PROSE = "Rivers run to the sea because water seeks the lowest ground that it can reach."


class Listener(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, *_):
        """The client may hang up."""


@pytest.fixture
def server():
    """Starts a server whose `answer(request)` gives a status, and JSON or pieces of bytes."""
    servers = []

    def start(answer, model="model"):
        numbers = itertools.count()

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.reply(200, {"data": [{"id": model}]})

            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                self.reply(*answer(body | dict(self.headers) | {"number": next(numbers)}))

            def reply(self, status, body):
                self.send_response(status)
                self.send_header("Retry-After", "0")
                self.end_headers()
                is_json = isinstance(body, dict | list)
                self.wfile.writelines([json.dumps(body).encode()] if is_json else body)

            def log_message(self, *_):
                pass

        servers.append(Listener(("127.0.0.1", 0), Handler))
        threading.Thread(target=servers[-1].serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].server_port}/v1"

    yield start
    for running in servers:
        running.shutdown()
        running.server_close()


def saying(message, finish="stop"):
    return 200, {"choices": [{"message": message, "finish_reason": finish}]}


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_exclamation_marks_in_the_reasoning_field_fail(server, field):
    report = smoke(server(lambda _: saying({"content": None, field: "!" * 40}, "length")))
    assert [(it.code, it.severity) for it in report.findings] == [("repetition", "fail")]
    assert "--dtype bfloat16" in report.findings[0].fix


def test_requests_are_sent_several_at_once(server):
    together = threading.Barrier(3, timeout=20)

    def answer(request):
        if pictures_in(request):
            return 400, {"error": "This is not a multimodal model."}
        together.wait()
        return saying({"content": "A fine answer."})

    assert smoke(server(answer)).verdict == "pass"


def test_a_server_error_fails_without_echoing_the_key(server, monkeypatch):
    monkeypatch.setenv("QUANTCHECK_API_KEY", KEY)
    report = smoke(server(lambda headers: (500, {"error": headers["Authorization"]})))
    assert [it.code for it in report.findings] == ["engine-crash"]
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
    return lambda it: (status, {"error": message}) if it.get("logprobs") else text(PROSE)


NAN = "Out of range float values are not JSON compliant: nan"
MODES = {
    "healthy": (lambda _: text(PROSE), "pass", []),
    "short answers": (lambda _: text("1111"), "pass", []),
    "busy": (lambda it: (429, {}) if it["number"] % 3 == 0 else text(PROSE), "pass", []),
    "marks, then a stop": (lambda _: text("!" * 128), "fail", ["repetition"]),
    "marks, then words": (lambda _: text("!" * 60 + " Thank you."), "fail", ["repetition"]),
    "four marks": (lambda _: text("!!!!", "length"), "fail", ["repetition"]),
    "a loop with no reason": (lambda _: text("and then " * 30, None), "fail", ["repetition"]),
    "some stuck": (
        lambda it: text("!" * 99 if it["seed"] % 5 < 2 else PROSE),
        "fail",
        ["repetition"],
    ),
    "one stuck": (
        lambda it: text("the " * 30 if it["number"] == 4 else PROSE),
        "warn",
        ["repetition"],
    ),
    "salad with no usage": (salad, "fail", ["word-salad"]),
    "invisible": (lambda _: text("\u200b\u2060\ufeff\u3164"), "fail", ["empty-output"]),
    "aborted": (lambda _: text("The", "abort"), "fail", ["engine-crash"]),
    "an error in a 200": (lambda _: (200, {"error": "dead"}), "fail", ["engine-crash"]),
    "one error": (
        lambda it: (500, {}) if it["seed"] == 7 else text(PROSE),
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
    assert (report.verdict, [it.code for it in report.findings]) == (verdict, found), report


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
    lambda it: (
        st.lists(it, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), it, max_size=3)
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
CLEAN = Connection("http://127.0.0.1", 1).clean


@given(JSON | st.fixed_dictionaries({"choices": st.tuples(CHOICE), "usage": USAGE | JSON}))
def test_any_reply_is_an_answer_that_can_be_judged_or_a_clear_error(reply):
    try:
        answer = read_answer(reply, 0, False, CLEAN)
    except (quantcheck.QuantcheckError, ServerFailedError):
        return
    seen = Served.model_validate_json(Served(asked=1, answers=[answer]).model_dump_json())
    found = [it.code for it in served.read(seen, [Prompt(kind="text", text="Hi")]).problems]
    assert ("non-finite" in found) == (not math.isfinite(answer.surprisal))


def pictures_in(request):
    return json.dumps(request["messages"]).count("data:image/")


@pytest.mark.parametrize("most", [0, 1, 2])
def test_a_server_gets_as_many_pictures_as_it_takes(server, most):
    def answer(request):
        if pictures_in(request) > most:
            return 400, {"error": {"message": f"At most {most} image(s) may be provided."}}
        return saying({"content": PROSE})

    report = smoke(server(answer))
    assert report.verdict == "pass", report
    assert max(len(it["images"]) for it in report.to_dict()["prompts"]) == most


@pytest.mark.parametrize(
    ("reply", "code"),
    [(saying({"content": "!" * 40}, "length"), "repetition"), ((500, {}), "engine-crash")],
)
def test_a_server_that_is_broken_only_on_pictures_fails(server, reply, code):
    report = smoke(server(lambda it: reply if pictures_in(it) else saying({"content": PROSE})))
    assert [(it.code, it.severity) for it in report.findings] == [(code, "fail")]
