"""Messages cross the pipe whole, and a child that does not read them holds nobody up."""

import pytest

from quantcheck._runner.process import Child, Startup
from quantcheck._runner.protocol import (
    Failure,
    Progress,
    Refusal,
    Reply,
    Request,
    Start,
    decode,
    encode,
)

ECHO = """
from quantcheck._runner.process import ParentPipe
from quantcheck._runner.protocol import Progress, Reply

print("before the pipe is taken over", flush=True)
parent = ParentPipe()
print("to the log", flush=True)
while True:
    body = parent.receive().body_json
    parent.send(Progress("echoing", 0.5))
    parent.send(Reply(body))
"""
LARGE = "é\n" * 5_000_000


@pytest.fixture
def child_running(tmp_path, monkeypatch):
    def start(program):
        (tmp_path / "program.py").write_text(program)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        monkeypatch.setattr("quantcheck._runner.process.CHILD_MODULE", "program")
        return Child(Startup("transformers"), tmp_path / "log")

    return start


@pytest.mark.parametrize(
    "message",
    [
        Start("{}", "/logs/not-utf-8-\udcff"),
        Request("{}"),
        Progress("loading", 0.25, 60),
        Reply(),
        Refusal("two\nlines"),
        Failure("KeyError", is_bug=True),
    ],
)
def test_a_message_is_one_line_and_comes_back_equal(message):
    (line,) = encode(message).splitlines()
    assert decode(line) == message


def test_large_requests_and_replies_arrive_whole_and_in_order(child_running, tmp_path):
    stages = []
    with child_running(ECHO) as child:
        child.send(Request(LARGE))
        child.send(Request("small"))
        replies = [child.receive(lambda *stage: stages.append(stage)).message for _ in range(2)]
    assert replies == [Reply(LARGE), Reply("small")]
    assert stages == [("echoing", 0.5)] * 2
    assert (tmp_path / "log").read_text() == "to the log\n"


def test_a_child_that_hangs_before_it_reads_a_large_job_is_a_stall(child_running, monkeypatch):
    monkeypatch.setenv("QUANTCHECK_STALL_SECONDS", "0.5")
    with child_running("import time; time.sleep(600)") as child:
        child.send(Start(LARGE, ""))
        assert child.receive(lambda *_: None).stalled_for == 0.5
    assert not child.is_alive


def test_a_reply_that_is_cut_short_is_a_death(child_running):
    cut = encode(Reply("{}"))[:-4]
    with child_running(f"import os; os.write(1, {cut!r}); os._exit(3)") as child:
        outcome = child.receive(lambda *_: None)
    assert (outcome.message, outcome.exit_code) == (None, 3)
