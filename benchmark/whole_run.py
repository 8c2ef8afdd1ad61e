"""A whole comparison against bare vLLM runs of the same requests."""

import hashlib
import json
import os
import sys
from collections import Counter
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

import quantcheck
from benchmark.timing import command_cost, cost, table
from quantcheck._checkpoint.streaming import Reader
from quantcheck._engines.process import engine_environment, run_child
from zoo import store, tiny

TITLE = "A whole comparison"


def section(scratch, args):
    small = (store.reference(), store.quantized("w8a8")["w8a8"])
    toy = tiny.build("llama", scratch / "toy")
    toys = (toy, store.quantize(toy, {"w8a8": scratch / "toy-w8a8"})["w8a8"])
    runs = {f"SmolLM2, `{it}`": (small, it) for it in args.presets}
    runs["Four random layers, `quick`"] = (toys, "quick")
    headers = ("Run", "Two bare runs, s", "`compare`", "One bare run, s", "Reference cached")
    return [
        "`compare` on a model and its W8A8 copy, start-up included, once each. The bare runs make "
        "the same prefill, replay, decode and generation requests through `vllm.LLM`, with no "
        "hooks, probes or lint. The last column has the bytes that are read beside the "
        "engine's own load, over the weights' size.",
        "",
        *table(
            (*headers, "Read of REF, QUANT"),
            [(name, *_figures(scratch, *it)) for name, it in runs.items()],
        ),
    ]


def _figures(scratch, models, preset):
    with _counting_bytes(scratch / "reads.jsonl") as read:
        notes = _note_requests(scratch, models, preset)
    shares = [
        sum(n for it, n in read.items() if it.resolve() in files)
        / sum(it.stat().st_size for it in files)
        for files in ([it.resolve() for it in folder.glob("*.safetensors")] for folder in models)
    ]
    env = engine_environment() | {"TORCH_COMPILE_DISABLE": "1"}
    replay = (sys.executable, "-m", "benchmark.requests_again")
    bare = [cost(*replay, path, env=env).seconds for path in notes]
    words = ("compare", *models, "--preset", preset, "--config", os.devnull, *tiny.ANY_LOSS)
    first, cached = (command_cost(*words).seconds for _ in range(2))
    return (
        f"{sum(bare):.0f}",
        f"{first:.0f} (×{first / sum(bare):.2f})",
        f"{bare[-1]:.0f}",
        f"{cached:.0f} (×{cached / bare[-1]:.2f})",
        ", ".join(f"{it:.2f}" for it in shares),
    )


@contextmanager
def _counting_bytes(childs):
    childs.write_text("")
    read, blocks, digest = Counter(), Reader.blocks, hashlib.file_digest

    def counted_blocks(reader, tensor, *rest):
        for block in blocks(reader, tensor, *rest):
            read[tensor.file] += block.nbytes
            yield block

    def counted_digest(file, kind):
        read[Path(file.name)] += os.path.getsize(file.name)
        return digest(file, kind)

    with (
        patch.object(Reader, "blocks", counted_blocks),
        patch("hashlib.file_digest", counted_digest),
        patch.dict(os.environ, NOTED_READS=str(childs)),
    ):
        yield read
    for line in childs.read_text().splitlines():
        for path, count in json.loads(line):
            read[Path(path)] += count


def _note_requests(scratch, models, preset):
    """A comparison that is not timed, and leaves a file of requests for each engine."""
    notes = []

    def noting(module, job, log, **keywords):
        notes.append(scratch / f"requests-{len(notes)}.jsonl")
        notes[-1].write_text("")
        with patch.dict(os.environ, NOTED_REQUESTS=str(notes[-1])):
            return run_child("benchmark.requests_noted", job, log, **keywords)

    with (
        patch("quantcheck._measure.job.run_child", noting),
        patch("quantcheck._workflows.bench.standing_by", nullcontext),
    ):
        quiet = {"config": os.devnull, "progress": False}
        quantcheck.compare(*models, preset=preset, max_kl=1e6, no_cache=True, **quiet)
    return notes
