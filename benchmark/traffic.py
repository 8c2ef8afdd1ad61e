"""What the traffic prompts add to `quick`, and a soak against a bare client."""

import os
import shutil
import time
from contextlib import nullcontext
from unittest.mock import patch

import quantcheck
from benchmark.served import noted, sent_again
from benchmark.stages import timed_stages
from benchmark.timing import table
from quantcheck._checks.soak import workflow
from quantcheck._recording.cache import cache_folder
from zoo import servers, store

TITLE = "Traffic"
_SOAK = 150
_ADDING = "quantcheck._commands.live_reference.with_traffic_prompts"


def section(*_):
    quantized = store.quantized("w8a8")["w8a8"]
    without, with_it = (_cold_and_cached(quantized, on) for on in (False, True))
    rows = [
        (f"`compare --preset quick`, {name}", "The same without them", before, after, 1.2)
        for name, before, after in zip(("cold", "cached"), without, with_it, strict=True)
    ]
    rows.append((f"`--soak {_SOAK}`", "A bare client", *_soak(quantized), 1.1))
    return [
        f"{store.MODEL} and its W8A8 copy. Its template takes no tools, so the prompts that have "
        "them are not run. Each figure is of one run. The soak is on a `vllm serve` "
        "that shares these cores, with a warm prefix cache. The bare client sends, streams and "
        "cancels the same requests, as many at a time, and parses no reply.",
        "",
        *table(
            ("Run", "Against", "That takes, s", "Ratio", "Target"),
            [
                (name, other, f"{theirs:.1f}", f"{ours / theirs:.2f}", target)
                for name, other, theirs, ours, target in rows
            ],
        ),
    ]


def _cold_and_cached(quantized, has_traffic):
    shutil.rmtree(cache_folder(), ignore_errors=True)
    with nullcontext() if has_traffic else patch(_ADDING, lambda prompts, *_: prompts):
        return [timed_stages(store.MODEL, quantized, no_cache=False).seconds for _ in range(2)]


def _soak(quantized):
    """The seconds that a bare client takes, and the soak, after one that warms the cache."""
    soak, seconds = workflow.on_server, []

    def twice(run):
        rounds = noted(lambda: soak(run))
        seconds.append(sent_again(rounds[:1]))
        run.server.seen.records.pop("SoakRecord")
        started = time.perf_counter()
        soak(run)
        seconds.append(time.perf_counter() - started)

    with servers.vllm(quantized) as url, patch.object(workflow, "on_server", twice):
        quiet = {"config": os.devnull, "progress": False}
        quantcheck.smoke(url, preset="quick", soak=_SOAK, **quiet).assert_ok()
    return seconds
