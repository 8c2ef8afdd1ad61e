"""A further question to loaded engines, and a repair to a budget, against a comparison."""

import os
import statistics
import time

import quantcheck
from benchmark.timing import command_cost, table
from zoo import store

TITLE = "Exploring and repairing"
_BUDGET = 0.16
_QUESTIONS = ("What is the capital of Norway?", "Why do cats purr?", "Name three metals.")


def section(scratch, _):
    quantized = store.quantized("w4a16")["w4a16"]
    argv = (store.MODEL, quantized, "--preset", "quick", "--config", os.devnull)
    with quantcheck.explore(store.MODEL, quantized, config=os.devnull, progress=False) as lab:
        lab.prompt("Hello.")
        lab.restore("layers.0")
        prompt = statistics.fmean(_seconds(lab.prompt, question) for question in _QUESTIONS)
        what_if = statistics.fmean(
            _seconds(lab.restore, f"layers.{layer}") for layer in (5, 11, 29)
        )
    cached = command_cost("compare", *argv).seconds
    repair = command_cost("repair", *argv, "--out", scratch / "out", "--max-kl", _BUDGET).seconds
    rows = {
        "`compare --preset quick`, reference cached": cached,
        f"A further prompt, mean of {len(_QUESTIONS)}": prompt,
        "A further what-if of one layer, mean of 3": what_if,
        f"`repair --max-kl {_BUDGET}`": repair,
    }
    return [
        f"On {store.MODEL} and its int4 copy. Answers have up to 40 tokens.",
        "",
        *table(
            ("", "Seconds", "Ratio"),
            [(k, f"{seconds:.1f}", f"{seconds / cached:.2f}") for k, seconds in rows.items()],
        ),
    ]


def _seconds(call, argument):
    started = time.perf_counter()
    call(argument)
    return time.perf_counter() - started
