"""A comparison's requests through bare vLLM, with no hooks, probes or lint."""

import os
import sys
from contextlib import nullcontext
from unittest.mock import patch

from benchmark.timing import cost
from quantcheck._runner.engine_process import run_job
from quantcheck._runner.process import engine_environment
from zoo.warm import in_this_process


def note_requests(scratch, argv):
    """Runs the command, untimed. Gives a file of settings and requests for each of its engines."""
    notes = []

    def noting(*arguments):
        notes.append(scratch / f"requests-{len(notes)}.jsonl")
        notes[-1].write_text("")
        with patch.dict(os.environ, NOTED_REQUESTS=str(notes[-1])):
            return run_job(*arguments)

    with (
        patch("quantcheck._runner.engine_runner.run_job", noting),
        patch("quantcheck._runner.process.CHILD_MODULE", "benchmark.requests_noted"),
        patch("quantcheck._runner.engine_runner.prewarmed", nullcontext),
        patch.dict(os.environ, NOTED_READS=os.getenv("NOTED_READS", os.devnull)),
    ):
        done = in_this_process([*map(str, argv), "--no-cache"])
    if done.returncode:
        raise RuntimeError(f"{argv} failed:\n{done.stdout}{done.stderr}")
    return notes


def bare_cost(note):
    env = engine_environment() | {"TORCH_COMPILE_DISABLE": "1"}
    return cost(sys.executable, "-m", "benchmark.requests_again", note, env=env)
