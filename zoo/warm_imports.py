"""What `warm` loads once, in the environment that an engine's own process would have."""

import gc
import multiprocessing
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


def _in_a_fork(function):
    """vLLM inspects each new model class in a process of its own, which would import all again."""
    result, sent = multiprocessing.Pipe(duplex=False)
    fork = multiprocessing.get_context("fork").Process(target=lambda: sent.send(function()))
    with sent:
        fork.start()
    try:
        return result.recv()
    except EOFError:
        return _in_a_new_process(function)
    finally:
        fork.join()


_registry = import_module("vllm.model_executor.models.registry")
_in_a_new_process, _registry._run_in_subprocess = _registry._run_in_subprocess, _in_a_fork
