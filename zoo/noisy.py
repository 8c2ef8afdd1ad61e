"""Run SmolLM2's healthy and broken checkpoints on inexact kernels, and write reports/noise.md."""

import argparse
import os
import random
import sys
import tempfile
from pathlib import Path

from zoo import cases, scorecard, store
from zoo.command import quantcheck
from zoo.editing import Copy
from zoo.run import RUNNER, rules_commit

# It gives SmolLM2 a floor of 0.014 or a little more, as has been published for a large MoE.
NOISE = 0.02
HEALTHY = ("W8A8", "FP8", "W8A16, FP8 KV cache", "int4, round to nearest", "int4, rotated")
# One of each kind of fault that an engine's run has a part in placing.
BROKEN = (
    ("scale x1.5", "w4a16"),
    ("scale x1.2", "w8a16"),
    ("one projection x1.15 in every layer", "w8a16"),
    ("one NaN scale", "w4a16"),
    ("scale missing", "w8a8"),
    ("two rows x3", "w8a8"),
    ("one group zeroed", "w4a16"),
    ("AWQ's packing order", "w4a16"),
    ("norm smoothed alone", "w4a16"),
    ("another rope_theta", "w4a16"),
    ("float16 overflow", "w4a16"),
    ("cache scales of 0.001", "w8a16"),
)


def compare(reference, recipe, flags=(), fault=None, rng=None):
    """Compare a noisy copy of a recipe's export. Return the report and the fault's place."""
    copy = Copy(store.quantized(recipe)[recipe] if recipe else store.reference())
    place = fault(copy, rng) if fault else None
    copy.config["kernel_noise"] = NOISE
    with tempfile.TemporaryDirectory() as scratch:
        folder = copy.save(Path(scratch, "noisy"))
        report = quantcheck(
            "compare", reference, folder, "--preset", "quick", *flags, runner=RUNNER
        )
    return {"recipe": recipe, "place": place, "report": report}


def results(reference, seed):
    healthy = {"itself": (None, [])} | {name: cases.HEALTHY[name] for name in HEALTHY}
    for name, (recipe, flags) in healthy.items():
        yield {"name": name} | compare(reference, recipe, flags)
    for kind, name, recipe, fault in cases.BROKEN:
        if (name, recipe) in BROKEN:
            rng = random.Random(f"{seed} {name}")
            found = compare(reference, recipe, fault=fault, rng=rng)
            yield {"kind": kind, "name": name} | found


def is_right(result):
    return scorecard.is_right(result) if "kind" in result else not scorecard.is_false_alarm(result)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int, help="it draws the faults' places")
    seed, rows, floors = parser.parse_args().seed, [], []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["QUANTCHECK_CACHE"] = scratch
        copy = Copy(store.reference())
        copy.config["kernel_noise"] = NOISE
        for result in results(copy.save(Path(scratch, "reference")), seed):
            report = result["report"]
            logits, first = report["logits"] or {}, report["first_divergent"] or {}
            floors += filter(None, [logits.get("kl_floor")])
            kl = "-" if logits.get("kl_mean") is None else f"{logits['kl_mean']:.3f}"
            right = "yes" if is_right(result) else "**NO**"
            named = (result["name"], result["recipe"] or "bf16", kl, report["verdict"])
            rows.append(scorecard.cells(*named, first.get("module", "none"), right))
            print(rows[-1] if is_right(result) else report["stdout"], flush=True)
    lines = [
        "# Inexact kernels",
        "",
        f"Written by `scripts/noise {seed}`, in vLLM {report['run']['version']} on "
        f"{report['run']['device']}, with the rules of `{rules_commit()}`. Every projection of "
        f"both models has {NOISE:.0%} of fresh noise added to its outputs at each call, which "
        f"gives SmolLM2-135M a `kl_floor` of {floors[0]:.4f}. This imitates a GPU's atomic "
        "additions, and has not been compared with them. Each row is one `compare --preset quick`. "
        "A healthy one is right with no defect and no check skipped, and a broken one if it fails "
        "at its module.",
        "",
        scorecard.cells("Checkpoint", "Recipe", "KL", "Verdict", "First divergent", "Right"),
        scorecard.rule(6),
    ]
    (store.ROOT / "reports/noise.md").write_text("\n".join([*lines, *rows]) + "\n", "utf-8")
    sys.exit(any("**NO**" in row for row in rows))


if __name__ == "__main__":
    main()
