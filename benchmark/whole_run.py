"""A whole comparison against bare vLLM runs of the same requests."""

import hashlib
import json
import os
import shutil
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from unittest.mock import patch

from benchmark.bare import bare_cost, note_requests
from benchmark.timing import command_cost, table
from quantcheck._checkpoint.streaming import Reader
from quantcheck._recording.cache import cache_folder
from zoo import store, tiny

TITLE = "A whole comparison"
TURNS = 3


def section(scratch, args):
    small = (store.reference(), store.quantized("w8a8")["w8a8"])
    toy = tiny.build("llama", scratch / "toy")
    toys = (toy, store.quantize(toy, {"w8a8": scratch / "toy-w8a8"})["w8a8"])
    runs = {f"SmolLM2, `{preset}`": (small, preset) for preset in args.presets}
    runs["Four random layers, `quick`"] = (toys, "quick")
    headers = ("Run", "Two bare runs, s", "`compare`", "One bare run, s", "Reference cached")
    return [
        "`compare` on a model and its W8A8 copy, start-up included. The bare runs make the same "
        "prefill, replay, decode and generation requests through `vllm.LLM`, with no hooks, "
        f"probes or lint. Each figure is the median of {TURNS} turns, and each ratio is taken "
        "within a turn, with its range in brackets. The last column has the bytes that are read "
        "beside the engine's own load, over the weights' size.",
        "",
        *table(
            (*headers, "Read of REF, QUANT"),
            [(name, *_figures(scratch, *run)) for name, run in runs.items()],
        ),
    ]


def _figures(scratch, models, preset):
    argv = ("compare", *models, "--preset", preset, "--config", os.devnull, *tiny.ANY_LOSS)
    with _counting_bytes(scratch / "reads.jsonl") as read:
        notes = note_requests(scratch, argv)
    shares = [
        sum(n for path, n in read.items() if path.resolve() in files)
        / sum(file.stat().st_size for file in files)
        for files in (
            [file.resolve() for file in folder.glob("*.safetensors")] for folder in models
        )
    ]
    two, cold, one, cached = zip(*(_turn(argv, *notes) for _ in range(TURNS)), strict=True)
    return (*_cells(two, cold), *_cells(one, cached), ", ".join(f"{share:.2f}" for share in shares))


def _turn(argv, references_note, quants_note):
    """Each `compare` runs next to the bare runs that it is held against."""
    shutil.rmtree(cache_folder(), ignore_errors=True)
    reference, cold = bare_cost(references_note).seconds, command_cost(*argv).seconds
    quant, cached = bare_cost(quants_note).seconds, command_cost(*argv).seconds
    return reference + quant, cold, quant, cached


def _cells(bare, ours):
    ratios = sorted(mine / theirs for theirs, mine in zip(bare, ours, strict=True))
    return (
        f"{median(bare):.0f}",
        f"×{median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})",
    )


@contextmanager
def _counting_bytes(child_reads):
    child_reads.write_text("")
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
        patch.dict(os.environ, NOTED_READS=str(child_reads)),
    ):
        yield read
    for line in child_reads.read_text().splitlines():
        for path, count in json.loads(line):
            read[Path(path)] += count
