"""Engines that run in this process, which spares each run its imports."""

import gc
import json
from contextlib import nullcontext
from pathlib import Path

from quantcheck._checkpoint.hashes import sha256
from quantcheck._checkpoint.model_files import settings_files
from quantcheck._prompts.encode import load_tokenizer
from quantcheck._runner.explore.worker import ExploreWorker
from quantcheck._runner.tasks import perform

_NOT_THE_TOKENIZERS = ("config.json", "generation_config.json", "model.safetensors.index.json")
_TOKENIZERS = {}


def run_job(job, _, on_progress):
    try:
        return perform(job, lambda stage, done=None, **_: on_progress(stage, done))
    finally:
        gc.unfreeze()


class LiveEngine:
    def __init__(self, job, _):
        self.job, self.worker = job, None

    def start(self, _):
        self.worker = self.worker or ExploreWorker(self.job, lambda **_: None)
        gc.unfreeze()

    def ask(self, message, *_):
        self.start(None)
        return self.worker.answer(message)

    def tell(self, message):
        if self.worker:
            self.worker.answer(message)

    def end(self):
        self.worker = None


def _tokenizer(source, *, trust_remote_code):
    """Loading one takes a fifth of a tiny model's run, and most tests have the same."""
    files = (it for it in settings_files(Path(source)) if it.name not in _NOT_THE_TOKENIZERS)
    model_type = json.loads(Path(source, "config.json").read_text("utf-8-sig")).get("model_type")
    key = (model_type, trust_remote_code, frozenset((it.name, sha256(it)) for it in files))
    if key not in _TOKENIZERS:
        _TOKENIZERS[key] = load_tokenizer(source, trust_remote_code=trust_remote_code)
    return _TOKENIZERS[key]


def move_in(monkeypatch):
    monkeypatch.setattr("quantcheck._runner.startup.load_tokenizer", _tokenizer)
    monkeypatch.setattr("quantcheck._runner.engine_runner.run_job", run_job)
    monkeypatch.setattr("quantcheck._runner.engine_runner.prewarmed", nullcontext)
    monkeypatch.setattr("quantcheck._commands.explore.LiveEngine", LiveEngine)
