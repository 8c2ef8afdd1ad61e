"""Files are read while the engines run, and a report lacks nothing for it."""

import threading
from pathlib import Path

import pytest

from quantcheck._checkpoint.hashes import Digest, sha256
from quantcheck._commands.background import in_background
from quantcheck._errors import DamagedFileError
from quantcheck._runner import engine_runner
from quantcheck._runner.job import EngineFailedError
from quantcheck._schema.measurements import Crash


def test_each_model_is_hashed_only_once_its_engine_runs(
    compare_here, tiny_model, changed, monkeypatch
):
    models = tiny_model(), changed(tiny_model(), lambda copy: None)
    started, update, run = (
        {model: threading.Event() for model in models},
        Digest.update,
        engine_runner.EngineRunner.run,
    )
    waited = []

    def running(self, title, job):
        started[job.folder].set()
        return run(self, title, job)

    def hashing(self, data):
        for folder in {part.file.parent for part in self._parts}:
            waited.append(started[folder].wait(30))
        update(self, data)

    monkeypatch.setattr(engine_runner.EngineRunner, "run", running)
    monkeypatch.setattr(Digest, "update", hashing)
    report = compare_here(*models, no_cache=True)
    assert (report["verdict"], set(waited)) == ("pass", {True})
    for side, folder in zip(("reference", "quantized"), models, strict=True):
        weights = Path(folder, "model.safetensors")
        assert report["run"][side]["files"][weights.name] == sha256(weights)


def test_the_values_are_linted_though_the_reference_never_ran(
    compare_here, tiny_model, changed, monkeypatch
):
    def fail(*_):
        raise EngineFailedError(Crash(kind="out-of-memory", stage="loading", error="full", log=""))

    broken = changed(tiny_model(), lambda copy: copy.multiply("model.norm", float("nan")))
    monkeypatch.setattr(engine_runner.EngineRunner, "run", fail)
    report = compare_here(tiny_model(), broken, no_cache=True)
    assert "bad-weights" in [finding["code"] for finding in report["findings"]]


def test_an_error_in_the_thread_is_raised_where_it_is_waited_for():
    def work(_):
        raise DamagedFileError("cut short")

    with in_background(work, "", shows_progress=False) as result, pytest.raises(DamagedFileError):
        result()


def test_work_that_nobody_waits_for_stops_at_its_next_report():
    steps = []

    def work(on_progress):
        for step in range(3000):
            on_progress(0)
            steps.append(step)
            threading.Event().wait(0.01)

    with in_background(work, "", shows_progress=False):
        pass
    assert len(steps) < 3000
