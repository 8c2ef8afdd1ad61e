"""A whole comparison against two bare vLLM runs of the same requests."""

import os
import sys
from unittest.mock import patch

import quantcheck
from benchmark.timing import command_cost, cost, table
from quantcheck._engines.process import engine_environment, run_child
from zoo import store

TITLE = "A whole comparison"


def section(scratch, _):
    quantized = store.quantized("w8a8")["w8a8"]
    notes = _note_requests(scratch, quantized)
    env = engine_environment() | {"TORCH_COMPILE_DISABLE": "1"}
    replay = (sys.executable, "-m", "benchmark.requests_again")
    bare = sum(cost(*replay, path, env=env).seconds for path in notes)
    words = ("compare", store.MODEL, quantized, "--preset", "standard", "--config", os.devnull)
    first, cached = (command_cost(*words).seconds for _ in range(2))
    return [
        f"`compare --preset standard` on {store.MODEL} and its W8A8 copy, start-up included, once "
        "each. The bare runs make the same prefill, replay, decode and generation requests through "
        "`vllm.LLM`, with no hooks, probes or lint.",
        "",
        *table(
            ("Run", "Seconds", "Ratio"),
            [
                ("Two bare vLLM runs", f"{bare:.0f}", ""),
                ("`compare`", f"{first:.0f}", f"{first / bare:.2f} of the bare runs"),
                (
                    "`compare`, reference cached",
                    f"{cached:.0f}",
                    f"{cached / first:.2f} of its first time",
                ),
            ],
        ),
    ]


def _note_requests(scratch, quantized):
    """A comparison that is not timed, and leaves a file of requests for each engine."""
    notes = []

    def noting(module, job, log, **keywords):
        notes.append(scratch / f"requests-{len(notes)}.jsonl")
        with patch.dict(os.environ, NOTED_REQUESTS=str(notes[-1])):
            return run_child("benchmark.requests_noted", job, log, **keywords)

    with patch("quantcheck._measure.job.run_child", noting):
        quantcheck.compare(store.MODEL, quantized, no_cache=True, config=os.devnull, progress=False)
    return notes
