"""Requantize with the printed ignore list, and with as many random layers. Writes a report."""

import argparse
import random
import tempfile
from pathlib import Path

from zoo import store
from zoo.command import finding
from zoo.run import compare

RECIPE, DRAWS = "w4a16", 3


def kl_ignoring(patterns):
    options = [word for pattern in patterns for word in ("--ignore", pattern)]
    with tempfile.TemporaryDirectory() as scratch:
        made = store.quantize(store.reference(), {RECIPE: Path(scratch, RECIPE)}, options=options)
        report = compare(store.MODEL, made[RECIPE])
    return report["logits"]["kl_mean"], report["verdict"]


def main():
    argparse.ArgumentParser(prog="scripts/ignore-list", description=__doc__).parse_args()
    report = compare(store.MODEL, store.quantized(RECIPE)[RECIPE])
    advice = finding(report, "loss-sources")["evidence"]
    rows = [("nothing", [], report["logits"]["kl_mean"], report["verdict"])]
    rows.append(("the printed list", advice["layers"], *kl_ignoring(advice["ignore"])))
    for seed in range(DRAWS):
        layers = random.Random(seed).sample(range(len(report["layers"])), len(advice["layers"]))
        patterns = [rf"re:model\.layers\.{layer}\..*" for layer in layers]
        rows.append((f"random, seed {seed}", layers, *kl_ignoring(patterns)))
    run = report["run"]
    lines = [
        "# Following the ignore list",
        "",
        f"Written by `scripts/ignore-list`: {store.MODEL} as {run['format']} by llm-compressor, "
        f"`compare --preset quick`, vLLM {run['version']} on {run['device']}. The list and the KL "
        "come from the same prompts.",
        "",
        "| Kept in 16 bits | Layers | Mean KL | Verdict |",
        "|---|---|---|---|",
    ]
    for name, layers, kl, verdict in rows:
        lines.append(f"| {name} | {', '.join(map(str, sorted(layers)))} | {kl:.3f} | {verdict} |")
    (store.ROOT / "reports/ignore-list.md").write_text("\n".join(lines) + "\n")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
