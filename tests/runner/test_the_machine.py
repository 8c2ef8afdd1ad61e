"""What the machine does is not the checkpoint's fault, and a run leaves the machine as it was."""

import os
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

import quantcheck
from quantcheck._commands.live_reference import LiveReference
from quantcheck._commands.settings import resolve_options
from quantcheck._engines.discovery import Hardware
from quantcheck._errors import NoReferenceError
from quantcheck._options.declared import CompareOptions
from quantcheck._runner.engine_runner import set_up
from quantcheck._runner.job import EngineFailedError
from quantcheck._runner.process import Child, Startup
from quantcheck._schema.measurements import Crash
from quantcheck._scratch import scratch_folder
from tests.recording.test_record import MODEL
from zoo import short
from zoo.command import quantcheck as in_a_shell

SHM = Path("/dev/shm")
SHARING = """
import mmap, os, sys, time
from multiprocessing.shared_memory import SharedMemory
from quantcheck._runner.process import ParentPipe
from quantcheck._runner.protocol import Progress

parent = ParentPipe()
time.sleep(0.1)
made = SharedMemory(create=True, size=64)
with open(os.environ["OTHERS"], "r+b") as file:
    held = mmap.mmap(file.fileno(), 0)
parent.send(Progress(made.name))
time.sleep(600)
"""


def test_an_engines_shared_memory_is_removed_and_nobody_elses(tmp_path, monkeypatch):
    (tmp_path / "sharing.py").write_text(SHARING)
    with (
        tempfile.NamedTemporaryFile(dir=SHM) as older,
        tempfile.TemporaryDirectory(dir=SHM) as newer,
    ):
        older.truncate(64)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        monkeypatch.setenv("OTHERS", older.name)
        monkeypatch.setattr("quantcheck._runner.process.CHILD_MODULE", "sharing")
        names = []

        def interrupt(name, _):
            names.append(name)
            assert (SHM / name).exists()
            Path(f"{newer}.meanwhile").touch()
            raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt), Child(Startup("vllm"), tmp_path / "log") as child:
            child.receive(interrupt)
        os.unlink(f"{newer}.meanwhile")
        assert (os.path.exists(older.name), (SHM / names[0]).exists()) == (True, False)


def test_a_later_run_sweeps_what_a_killed_one_left(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "qc-the-users-own").mkdir()
    killed = (
        "import os; from quantcheck._scratch import scratch_folder\n"
        "with scratch_folder() as folder: (folder / 'big').touch(); os.kill(os.getpid(), 9)"
    )
    subprocess.run([sys.executable, "-c", killed], env=os.environ | {"TMPDIR": str(tmp_path)})
    assert len(list(tmp_path.glob("qc-*/big"))) == 1
    with scratch_folder() as running, scratch_folder() as later:
        assert set(tmp_path.iterdir()) == {running, later, tmp_path / "qc-the-users-own"}


def test_a_recording_that_fills_the_disk_is_inconclusive(tmp_path):
    def with_small_files(argv):
        # Python would leave its bytecode files cut short, for later imports to fail on.
        script = 'ulimit -f 40; export PYTHONDONTWRITEBYTECODE=1; exec "$@"'
        command = ["sh", "-c", script, "-", sys.executable, "-m", "quantcheck"]
        return subprocess.run([*command, *argv], capture_output=True, text=True)

    flags = ["--engine", "transformers", "--no-cache", *short.flags(tmp_path)]
    report = in_a_shell("compare", MODEL, MODEL, *flags, runner=with_small_files)
    assert (report["verdict"], report["findings"]) == ("inconclusive", []), report["stdout"]
    assert "Free some disk space" in report["checks"][0]["reason"]


def test_a_tight_fit_gets_the_share_of_the_gpu_that_a_server_has(monkeypatch):
    shares = []

    def run_job(job, *_):
        shares.append("vLLM's" if job.takes_default_memory else job.flags.gpu_memory_utilization)
        raise EngineFailedError(Crash(kind="out-of-memory", stage="loading", error="", log=""))

    gpu = Hardware("A GPU", (10**11,), 10**11)
    monkeypatch.setattr("quantcheck._runner.engine_runner.find_hardware", lambda *_: gpu)
    monkeypatch.setattr("quantcheck._runner.engine_runner.run_job", run_job)
    assert quantcheck.smoke(MODEL, **short.KEYWORDS).verdict == "inconclusive"
    quantcheck.smoke(MODEL, gpu_memory_utilization=0.5, **short.KEYWORDS)
    assert shares == [None, "vLLM's", 0.5]


@pytest.mark.parametrize(
    ("kind", "message", "is_the_machines"),
    [("crash", "crashed while loading", False), ("hang", "hung while loading", True)],
)
def test_a_reference_that_fails_on_a_servers_answers_says_why(
    monkeypatch, tmp_path, kind, message, is_the_machines
):
    def run_job(*_):
        raise EngineFailedError(Crash(kind=kind, stage="loading", error="", log=""))

    monkeypatch.setattr("quantcheck._runner.engine_runner.run_job", run_job)
    settings = resolve_options(CompareOptions(MODEL, MODEL, **short.KEYWORDS), [])
    reference = LiveReference(str(MODEL), set_up("transformers", progress=False), settings)
    with pytest.raises(quantcheck.QuantcheckError, match=message) as raised:
        reference.follow([], tmp_path)
    assert isinstance(raised.value, NoReferenceError) == is_the_machines


@pytest.mark.parametrize(
    ("code", "message"), [("GatedRepo", "is gated"), ("RepoNotFound", "private")]
)
def test_a_gated_model_says_to_log_in(tmp_path, code, message):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("X-Error-Code", code)
            self.end_headers()

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        command = [sys.executable, "-m", "quantcheck", "lint", "org/model"]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        hub.shutdown()
    assert (done.returncode, message in done.stderr, "hf auth login" in done.stderr) == (
        2,
        True,
        True,
    )
