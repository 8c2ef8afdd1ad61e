"""`quantcheck repair` on the zoo's broken checkpoints. It writes reports/repairs.md.

Results are kept in .cache/repairs, so a run that is stopped goes on where it was.
"""

import argparse
import json
import random
import shutil
import tempfile
from pathlib import Path

from benchmark.sections import write_section
from benchmark.timing import table
from zoo import cases, store
from zoo.command import defects, quantcheck, skipped
from zoo.editing import Copy
from zoo.run import RUNNER

RESULTS = store.ROOT / ".cache/repairs"
_BROKEN = {store.MODEL: cases.BROKEN} | {
    model: broken for model, (_, broken) in cases.UNTUNED.items()
}
_OPENING = (
    "# Repairs\n\nWritten by `scripts/repairs`. Each of [the zoo](scorecard.md)'s broken "
    "checkpoints goes through `repair --preset quick` in vLLM on a CPU, and the copy through a "
    "separate `compare`. It counts as repaired if that exits with 0, with no defect and no check "
    "skipped. `warn` is for the format's own loss. The fixes were developed on SmolLM2's faults, "
    "and one on SmolVLM's shifted positions.\n"
)
_QUICK = ("--preset", "quick")


def repair_case(model, draw, case, calibration):
    """Plant a case's fault, repair it, and check the copy with a separate `compare`."""
    _, name, recipe, fault = case
    copy = Copy(store.quantized(recipe, calibration=calibration, model=model)[recipe])
    fault(copy, random.Random(draw))
    with tempfile.TemporaryDirectory() as scratch:
        broken, out = copy.save(Path(scratch, "broken")), Path(scratch, "repaired")
        report = quantcheck("repair", model, broken, "--out", out, *_QUICK, runner=RUNNER)
        again = (
            quantcheck("compare", model, out, *_QUICK, runner=RUNNER) if out.exists() else report
        )
    healthy = not (again["exit_code"] or defects(again) or skipped(again))
    return {
        "name": name,
        "recipe": recipe,
        "is_mended": healthy and bool(report["repair"]["changes"]),
        "verdict": again["verdict"],
        "kl": (again["logits"] or {}).get("kl_mean"),
        "repair": report["repair"],
        "stdout": report["stdout"],
    }


def cached(model, seed, number, case, calibration):
    """A case's result from .cache/repairs, where it is put on first use."""
    path = RESULTS / f"{model.rpartition('/')[2]}-{seed}-{number}.json"
    if not path.exists():
        result = repair_case(model, f"{seed} {number}", case, calibration)
        path.write_text(json.dumps(result))
        print(number, *row(result), sep=" | ", flush=True)
    return json.loads(path.read_text())


def row(result):
    repair = result["repair"]
    changes = dict.fromkeys(
        change["change"].partition(":")[0].rstrip(".") for change in repair["changes"]
    )
    left = (f"**Not repaired: {fault['reason']}**" for fault in repair["unmended"])
    kl = "" if result["kl"] is None else f"{result['kl']:.3g}"
    return (
        result["name"],
        f"`{result['recipe']}`",
        ". ".join([*changes, *left]),
        result["verdict"],
        kl,
    )


def section(seed, found, total):
    repaired, left = sum(result["is_mended"] for result in found), total - len(found)
    summary = f"With seed {seed}, **{repaired} of {len(found)}** are repaired."
    if left:
        summary += f" The other {left} have not been run."
    return [
        summary,
        "",
        *table(("Fault", "Format", "What it did", "Verdict", "KL"), map(row, found)),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int, help="it draws the places of the faults")
    parser.add_argument("--calibration", type=Path, help="a text file, for GPTQ and the like")
    parser.add_argument("--fresh", action="store_true", help="forget the results kept so far")
    parser.add_argument("--models", nargs="+", choices=_BROKEN, default=_BROKEN)
    args = parser.parse_args()
    if args.fresh:
        shutil.rmtree(RESULTS, ignore_errors=True)
    RESULTS.mkdir(parents=True, exist_ok=True)
    calibration = args.calibration and args.calibration.resolve()
    for model in args.models:
        found = []
        try:
            for number, case in enumerate(_BROKEN[model]):
                found.append(cached(model, args.seed, number, case, calibration))
        finally:
            lines = section(args.seed, found, len(_BROKEN[model]))
            write_section(store.ROOT / "reports/repairs.md", _OPENING, _BROKEN, model, lines)


if __name__ == "__main__":
    main()
