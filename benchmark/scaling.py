"""Ten times the tokens, and the same text in llama.cpp."""

import json
import os

from transformers import AutoTokenizer

from benchmark import llama_cpp
from benchmark.timing import command_cost, growth, table
from zoo import store, tiny

TITLE = "More tokens"
LENGTH, FEW, MANY = 512, 8, 80
LARGE_VOCABULARY = 151_936


def section(scratch, args):
    ids = AutoTokenizer.from_pretrained(store.reference())(args.text.read_text("utf-8"))[
        "input_ids"
    ]
    wide = tiny.build("llama", scratch / "wide", vocab_size=LARGE_VOCABULARY)
    pairs = {
        f"{store.MODEL} and W8A8": (store.MODEL, store.quantized("w8a8")["w8a8"]),
        f"A tiny random model with {LARGE_VOCABULARY:,} tokens, and itself": (wide, wide),
    }
    runs = {
        name: [_compare(scratch / f"{n}-{rows}", *pair, ids, rows) for rows in (FEW, MANY)]
        for n, (name, pair) in enumerate(pairs.items())
    }
    grown = [
        (name, *(growth(few[0][n], many[0][n]) for n in (0, 1)))
        for name, (few, many) in runs.items()
    ]
    (_, few_bytes), (ours, many_bytes) = next(iter(runs.values()))
    scored = MANY * (LENGTH - 1)
    added = (many_bytes - few_bytes) / (scored - FEW * (LENGTH - 1))
    theirs = llama_cpp.two_passes(scratch, args, LENGTH, MANY)
    tools = [
        ("quantcheck, bf16 and W8A8", scored, ours.seconds, added, many_bytes - added * scored),
        (
            f"llama.cpp (built for {theirs.features}), bf16 and Q8_0",
            theirs.scored,
            theirs.seconds,
            theirs.bytes / theirs.scored,
            0,
        ),
    ]
    return [
        f"`compare --preset quick` with an empty cache, on {FEW * LENGTH:,} and "
        f"{MANY * LENGTH:,} tokens of {args.text.name} in rows of {LENGTH}, once each. Memory is "
        "the largest process's.",
        "",
        *table(("Models", "Seconds", "Peak MiB"), grown),
        "",
        f"The same {MANY * LENGTH:,} tokens in the two passes of "
        "`llama-perplexity --kl-divergence`, which scores the second half of each row. "
        "quantcheck's time includes both start-ups and every other check.",
        "",
        *table(
            (
                "Tool",
                "Scored tokens",
                "Seconds",
                "ms a scored token",
                "KB an added token",
                "Fixed MB",
            ),
            (
                (
                    name,
                    f"{n:,}",
                    f"{s:.0f}",
                    f"{1000 * s / n:.2f}",
                    f"{each / 1e3:.2f}",
                    f"{fixed / 1e6:.0f}",
                )
                for name, n, s, each, fixed in tools
            ),
        ),
    ]


def _compare(folder, reference, quantized, ids, rows):
    """A comparison's cost, and the size of its recording."""
    folder.mkdir()
    lines = (json.dumps({"token_ids": ids[n * LENGTH : (n + 1) * LENGTH]}) for n in range(rows))
    (folder / "rows.jsonl").write_text("\n".join(lines))
    argv = ("--preset", "quick", "--prompts", folder / "rows.jsonl", "--config", os.devnull)
    env = os.environ | {"QUANTCHECK_CACHE": str(folder)}
    spent = command_cost("compare", reference, quantized, *argv, env=env)
    return spent, sum(path.stat().st_size for path in folder.glob("recordings/*/*"))
