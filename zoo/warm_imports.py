"""What `warm` loads once, in the environment that an engine's own process would have."""

import gc
import os
from importlib import import_module
from importlib.util import find_spec

from quantcheck._runner.process import Startup, engine_environment
from zoo import imitations

os.environ.update(engine_environment(Startup("vllm", disables_compilation=True)))
gc.disable()
for name in (
    "quantcheck._runner.tasks",
    "quantcheck._engines.vllm.engine",
    "quantcheck._engines.vllm.renderer",
    "transformers.models.auto.tokenization_auto",
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.worker.cpu_model_runner",
):
    # A later release lacks the last.
    if find_spec(name):
        import_module(name)
imitations.register()
