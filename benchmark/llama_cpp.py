"""The small model in llama.cpp: converted, quantized, and compared by its own tool."""

import re
import shutil
from typing import NamedTuple

from benchmark.timing import cost
from zoo import store
from zoo.gguf_file import write_gguf


class Passes(NamedTuple):
    # The instructions that this build uses, which decide its speed.
    features: str
    scored: int
    seconds: float
    bytes: int


def two_passes(scratch, args, length, chunks):
    perplexity, quantize = (
        shutil.which(f"llama-{name}", path=args.llama_cpp) for name in ("perplexity", "quantize")
    )
    whole, narrow, logits = (scratch / name for name in ("bf16.gguf", "q8_0.gguf", "logits.bin"))
    write_gguf(store.reference(), whole)
    cost(quantize, whole, narrow, "Q8_0")
    common = ("-c", length, "--chunks", chunks, "--kl-divergence-base", logits)
    first = cost(perplexity, "-m", whole, "-f", args.text, *common)
    seconds = first.seconds + cost(perplexity, "-m", narrow, "--kl-divergence", *common).seconds
    features = re.findall(r"(\w+) = 1", re.search(r"CPU :.*", first.printed)[0])
    return Passes(" ".join(features), chunks * (length // 2 - 1), seconds, logits.stat().st_size)
