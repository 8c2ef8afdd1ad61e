"""Quantize a tiny random model of each family, corrupt each kind of tensor that it stores, and
write reports/families.md.

Results are kept in .cache/families, so a run that is stopped goes on where it was.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

from quantcheck._checkpoint.experts import expert_part
from zoo import releases, short, store, tiny
from zoo.architectures import ARCHITECTURES
from zoo.command import quantcheck, skipped
from zoo.families import checkpoints, table
from zoo.run import RUNNER, rules_commit


def sweep(family, seed, scratch):
    """Compare a family's healthy copy, and then each round of corrupted tensors."""
    reference, quantized = checkpoints.build(family)
    flags = [*short.flags(scratch), *tiny.ANY_LOSS]

    def compare(folder):
        if family in checkpoints.FILES_ONLY:
            return quantcheck("lint", folder, "--reference", reference, runner=RUNNER)
        if release := checkpoints.RELEASES.get(family):
            return quantcheck(
                "compare", reference, folder, *flags, env=releases.environment(release)
            )
        return quantcheck("compare", reference, folder, *flags, runner=RUNNER)

    try:
        healthy = compare(quantized)
        reasons = (check["reason"] for check in skipped(healthy))
        refusal = next((reason for reason in reasons if reason.startswith("The reference")), None)
    except RuntimeError as error:
        refusal = str(error).partition("Error: ")[2].replace(f" {reference}", "")
    if refusal:
        flags, refusal = [*flags, "--engine", "transformers"], refusal.partition(" The log is")[0]
        healthy = compare(quantized)
    found, printed = {}, [healthy["stdout"]]
    for number, names in enumerate(checkpoints.rounds(quantized, f"{family} {seed}")):
        report = compare(checkpoints.save_corrupted(quantized, names, scratch / str(number)))
        printed.append(report["stdout"])
        named = _named_modules(report) - _named_modules(healthy)
        found |= {name: _outcome(name, named) for name in names}
    return {
        "family": family,
        "run": healthy["run"],
        "refusal": refusal,
        "verdict": healthy["verdict"],
        "alarms": [
            finding["code"] for finding in healthy["findings"] if finding["severity"] != "info"
        ],
        "skipped": [check["name"] for check in skipped(healthy)],
        "corruptions": found,
        "commit": rules_commit(),
        "printed": printed,
    }


def _named_modules(report):
    placed = [
        finding
        for finding in report["findings"]
        if finding["location"] and finding["severity"] != "info"
    ]
    return {
        module
        for finding in placed
        for module in [finding["location"]["module"], *finding["evidence"].get("modules", [])]
    }


def _outcome(tensor, named):
    """Whether findings name a corrupted tensor's "module" or "layer", or it was "missed".

    A tensor of stacked experts is a module in itself.
    """
    part = expert_part(tensor)
    if named & {tensor, tensor.rpartition(".")[0], part and part.module}:
        return "module"
    return "layer" if checkpoints.layer_of(tensor) in map(checkpoints.layer_of, named) else "missed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int, help="it draws the layer of each corruption")
    parser.add_argument("--again", nargs="*", metavar="FAMILY", help="rerun these alone, or all")
    args = parser.parse_args()
    results = []
    for family in args.again or [*ARCHITECTURES, *checkpoints.STAND_INS]:
        path = checkpoints.FOLDER / family / f"seed-{args.seed}.json"
        if args.again is not None or not path.exists():
            with tempfile.TemporaryDirectory() as scratch:
                os.environ["QUANTCHECK_CACHE"] = scratch
                result = sweep(family, args.seed, Path(scratch))
            path.with_suffix(".partial").write_text(json.dumps(result))
            path.with_suffix(".partial").rename(path)
            print(table.row(result), *table.misses(result), sep="\n", flush=True)
        results.append(json.loads(path.read_text()))
    if not args.again:
        (store.ROOT / "reports/families.md").write_text(table.write(results, args.seed), "utf-8")


if __name__ == "__main__":
    main()
