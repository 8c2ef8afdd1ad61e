"""Check each vLLM release from 0.32 to the newest on a CPU, and write reports/rig.md.

Results are kept in .cache/rig, so a run that is stopped goes on where it was.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from zoo import faults, releases, short, store
from zoo.command import codes, places, quantcheck, skipped
from zoo.editing import Copy
from zoo.run import rules_commit
from zoo.scorecard import cells, commits, rule

RESULTS = store.ROOT / ".cache/rig"


def checkpoints(scratch):
    """Yield each trained case: its name, its folder, and the modules that must be named."""
    quantized = store.quantized("w8a8", "w4a16")
    yield "W8A8", quantized["w8a8"], []
    copy = Copy(quantized["w4a16"])
    ruined = faults.three_ruined_scales(copy, 0)
    yield "W4A16, three ruined scales", copy.save(scratch / "ruined"), list(ruined)


def is_as_expected(report, modules):
    return (
        sorted(places(report), key=str) == sorted(modules)
        and report["exit_code"] == int(bool(modules))
        and not skipped(report)
        # Such as that vLLM's renderer does not start.
        and "engine-notice" not in codes(report)
    )


def run_release(release):
    env, results = releases.environment(release), {}
    with tempfile.TemporaryDirectory() as scratch:
        env["QUANTCHECK_CACHE"] = scratch
        argv = [sys.executable, "-m", "zoo.warm", "demo", "--self-test"]
        done = subprocess.run(argv, cwd=scratch, env=env, capture_output=True, text=True)
        results["Self-test"] = "**NO**" if done.returncode else "yes"
        print(done.stdout, flush=True)
        flags = short.flags(Path(scratch), new_tokens=3)
        for name, folder, modules in checkpoints(Path(scratch)):
            report = quantcheck("compare", store.MODEL, folder, *flags, env=env)
            kl = "" if modules else f", at KL {(report['logits'] or {}).get('kl_mean', 0):.4f}"
            results[name] = f"yes{kl}" if is_as_expected(report, modules) else "**NO**"
            print(results[name] if "yes" in results[name] else report["stdout"], flush=True)
    return {"run": report["run"], "results": results, "commit": rules_commit()}


def table(rows):
    names = list(rows[0]["results"])
    lines = [
        "# vLLM releases",
        "",
        f"Written by `scripts/rig`, on {rows[0]['run']['device']}, with the rules of "
        f"{commits(rows)}. 0.32 is the CPU build. Each later release is the official wheel's "
        "Python, with its V2 model runner, over that build's compiled kernels.",
        "",
        "The self-test is `quantcheck demo --self-test`. The other two are SmolLM2-135M on three "
        "short prompts. A yes means that every check ran, that vLLM rendered the chats, and that "
        "the planted faults were named and nothing else was.",
        "",
        cells("vLLM", "Its class for Llama", *names),
        rule(2 + len(names)),
    ]
    for row in rows:
        run = row["run"]
        lines.append(
            cells(run["version"], run["quantized"]["implementation"], *row["results"].values())
        )
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(prog="scripts/rig", description=__doc__)
    parser.add_argument("--again", nargs="*", metavar="RELEASE", help="rerun these, or all")
    again, rows = parser.parse_args().again, []
    RESULTS.mkdir(parents=True, exist_ok=True)
    for release in releases.RELEASES:
        path = RESULTS / f"{release}.json"
        if not path.exists() or again == [] or release in (again or ()):
            path.write_text(json.dumps(run_release(release)))
        rows.append(json.loads(path.read_text()))
    (store.ROOT / "reports/rig.md").write_text(table(rows), "utf-8")
    sys.exit(any("NO" in result for row in rows for result in row["results"].values()))


if __name__ == "__main__":
    main()
