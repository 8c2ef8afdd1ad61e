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

_NOT_TOKENIZER_FILES = ("config.json", "generation_config.json", "model.safetensors.index.json")
_TOKENIZERS = {}


def run_job(job, _, on_progress):
    try:
        return perform(job, lambda stage, done=None, **_: on_progress(stage, done))
    finally:
        gc.unfreeze()


class InProcessEngine:
    """What `explore` uses of EngineProcess."""

    def __init__(self, job, _):
        self.job, self.worker = job, None

    def start(self, _):
        self.worker = self.worker or ExploreWorker(self.job, lambda **_: None)
        gc.unfreeze()

    def ask(self, request, *_):
        self.start(None)
        return self.worker.handle(request)

    def tell(self, request):
        if self.worker:
            self.worker.handle(request)

    def close(self):
        self.worker = None


def _tokenizer(source, *, trust_remote_code):
    """A cached tokenizer. Loading one takes a fifth of a tiny model's run."""
    files = (file for file in settings_files(Path(source)) if file.name not in _NOT_TOKENIZER_FILES)
    model_type = json.loads(Path(source, "config.json").read_text("utf-8-sig")).get("model_type")
    key = (model_type, trust_remote_code, frozenset((file.name, sha256(file)) for file in files))
    if key not in _TOKENIZERS:
        _TOKENIZERS[key] = load_tokenizer(source, trust_remote_code=trust_remote_code)
    return _TOKENIZERS[key]


def move_in(monkeypatch):
    monkeypatch.setattr("quantcheck._runner.startup.load_tokenizer", _tokenizer)
    monkeypatch.setattr("quantcheck._runner.engine_runner.run_job", run_job)
    monkeypatch.setattr("quantcheck._runner.engine_runner.prewarmed", nullcontext)
    monkeypatch.setattr("quantcheck._commands.explore.EngineProcess", InProcessEngine)
