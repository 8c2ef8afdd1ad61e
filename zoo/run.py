"""Run `quantcheck compare --preset quick` on the zoo, and write reports/scorecard.md.

Results are kept in .cache/zoo, so a run that is stopped goes on where it was.
"""

import argparse
import json
import random
import shutil
import subprocess
import tempfile
from pathlib import Path

from zoo import cases, frozen, scorecard, store, warm
from zoo.command import quantcheck
from zoo.editing import Copy

RESULTS = store.ROOT / ".cache/zoo"
RULES = (
    "src/quantcheck/_checks",
    "src/quantcheck/_judge",
    "src/quantcheck/_lint",
    "src/quantcheck/_thresholds.py",
)
RUNNER = warm.run if warm.can_fork() else warm.in_this_process


def compare(model, folder, flags=()):
    """`compare`'s report, with its `evidence` and the findings of `lint` that it `missed`."""
    with frozen.noting() as captured:
        report = quantcheck("compare", model, folder, "--preset", "quick", *flags, runner=RUNNER)
    linted = quantcheck("lint", folder, "--reference", model, *flags, runner=RUNNER)
    return report | {"evidence": captured[0], "missed": frozen.missed(report, linted)}


def run_healthy(model, name, case, calibration, command="compare"):
    recipe, flags = case
    folder = model
    if recipe:
        folder = store.quantized(recipe, calibration=calibration, model=model)[recipe]
    if command == "smoke":
        report = quantcheck("smoke", folder, "--preset", "quick", *flags, runner=RUNNER)
    else:
        report = compare(model, folder, flags)
    return {"name": name, "recipe": recipe, "report": report}


def run_broken(model, draw, case, calibration):
    kind, name, recipe, fault = case
    copy = Copy(store.quantized(recipe, calibration=calibration, model=model)[recipe])
    place = fault(copy, random.Random(draw))
    with tempfile.TemporaryDirectory() as scratch:
        report = compare(model, copy.save(Path(scratch, "broken")))
    return {"kind": kind, "name": name, "recipe": recipe, "place": place, "report": report}


def results(model, healthy, broken, seeds, calibration):
    """Run a model's cases. Return the healthy ones' results, and the broken ones' by seed."""
    label = model.rpartition("/")[2]
    return [
        cached(f"{label}-healthy-{n}", run_healthy, model, *case, calibration)
        for n, case in enumerate(healthy.items())
    ], {
        seed: [
            cached(f"{label}-{seed}-{n}", run_broken, model, f"{seed} {n}", case, calibration)
            for n, case in enumerate(broken)
        ]
        for seed in seeds
    }


def by_name(healthy, by_seed, prefix=""):
    """The reports of the healthy checkpoints and of the first seed, as the tests name them."""
    broken = next(iter(by_seed.values()))
    reports = {result["name"]: result["report"] for result in healthy}
    reports |= {f"{result['name']}, in {result['recipe']}": result["report"] for result in broken}
    return {prefix + name: report for name, report in reports.items()}


def rules_commit():
    """The commit that last changed a rule or a threshold."""
    log = ["git", "log", "-1", "--format=%h", "--", *RULES]
    return subprocess.run(log, cwd=store.ROOT, capture_output=True, text=True).stdout.strip()


def cached(name, make, *arguments):
    """The result of `make(*arguments)` from .cache/zoo, where it is put on first use."""
    path = RESULTS / f"{name}.json"
    if not path.exists():
        result = {"commit": rules_commit()} | make(*arguments)
        path.with_suffix(".partial").write_text(json.dumps(result))
        path.with_suffix(".partial").rename(path)
        print(name, scorecard.row(result), flush=True)
    return json.loads(path.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="+", type=int, help="each draws new places for the faults")
    parser.add_argument("--calibration", type=Path, help="a text file, for GPTQ and the like")
    parser.add_argument("--fresh", action="store_true", help="forget the results kept so far")
    parser.add_argument("--freeze", action="store_true", help="save the first seed for the tests")
    args = parser.parse_args()
    calibration = args.calibration and args.calibration.resolve()
    if args.fresh:
        shutil.rmtree(RESULTS, ignore_errors=True)
    RESULTS.mkdir(parents=True, exist_ok=True)
    untuned = {
        model: results(model, *model_cases, args.seeds, calibration)
        for model, model_cases in cases.UNTUNED.items()
    }
    healthy, by_seed = results(store.MODEL, cases.HEALTHY, cases.BROKEN, args.seeds, calibration)
    if args.freeze:
        named = by_name(healthy, by_seed)
        named |= by_name(*untuned[store.PYTHIA], prefix="Pythia: ")
        frozen.freeze({name: (report["evidence"], report) for name, report in named.items()})
    for number, (result, case) in enumerate(zip(healthy, cases.HEALTHY.items(), strict=True)):
        smoke = cached(f"smoke-{number}", run_healthy, store.MODEL, *case, calibration, "smoke")
        result["smoke"] = smoke["report"]["verdict"]
    source = calibration.name if calibration else "built-in prompts"
    text = scorecard.write(healthy, by_seed, source) + scorecard.untuned(untuned)
    (store.ROOT / "reports/scorecard.md").write_text(text, "utf-8")


if __name__ == "__main__":
    main()
