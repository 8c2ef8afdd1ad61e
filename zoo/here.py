"""Engines that run in this process, which spares each run its imports."""

import gc
from contextlib import nullcontext

from quantcheck._live.desk import Desk
from quantcheck._measure.tasks import perform


def run_job(job, _, on_progress):
    try:
        return perform(job, lambda stage, done=None, **_: on_progress(stage, done))
    finally:
        gc.unfreeze()


class LiveEngine:
    def __init__(self, job, _):
        self.job, self.desk = job, None

    def start(self, _):
        self.desk = self.desk or Desk(self.job, lambda **_: None)
        gc.unfreeze()

    def ask(self, message, *_):
        self.start(None)
        return self.desk.answer(message)

    def end(self):
        self.desk = None


def move_in(monkeypatch):
    monkeypatch.setattr("quantcheck._workflows.bench.run_job", run_job)
    monkeypatch.setattr("quantcheck._workflows.bench.standing_by", nullcontext)
    monkeypatch.setattr("quantcheck._workflows.exploring.LiveEngine", LiveEngine)
