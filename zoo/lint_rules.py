"""Load what lint flags, and each twin, in real vLLM. Writes reports/lint-rules.md."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import quantcheck
from quantcheck._engines.discovery import installed_versions
from quantcheck._runner.process import engine_environment
from zoo import lint_cases, store, tiny

# A smaller change in every logprob is taken for rounding.
MISREAD_NATS = 0.05


def sources(folder):
    made = {name: tiny.build(name, folder / name) for name in lint_cases.ARCHITECTURES}
    return made | store.quantize(
        made["llama"], {recipe: folder / recipe for recipe in lint_cases.RECIPES}
    )


def in_vllm(jobs, folder):
    """Equal jobs run once."""
    folder.mkdir()
    paths = {text: folder / f"{n:03}.job" for n, text in enumerate(dict.fromkeys(jobs))}
    for text, path in paths.items():
        path.write_text(text)
    env = engine_environment() | {"TORCH_COMPILE_DISABLE": "1", "PYTHONPATH": str(store.ROOT)}
    env["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
    with (store.ROOT / ".cache/lint-rules.log").open("w") as log:
        command = [sys.executable, "-m", "zoo.bare_vllm", folder]
        subprocess.run(command, check=True, env=env, stdout=log, stderr=log)
    return [json.loads(paths[text].with_suffix(".json").read_text()) for text in jobs]


def outcome(faulty, twin):
    if "error" in faulty:
        error = re.sub(r"/tmp/\S+|[|`]", "", faulty["error"])
        return f"Crashes: `{error[:90].strip()}`"
    if "error" in twin:
        return "Loads"
    shift = np.abs(np.array(faulty["logprobs"]) - twin["logprobs"]).max()
    if not shift <= MISREAD_NATS:
        return (
            f"Loads; logprobs {f'move by up to {shift:.2g}' if np.isfinite(shift) else 'are NaN'}"
        )
    changed = [name for name in twin if name != "logprobs" and faulty[name] != twin[name]]
    return f"Loads; changes {', '.join(changed)}" if changed else "**Loads, and behaves the same**"


def main():
    parser = argparse.ArgumentParser(prog="scripts/lint-rules", description=__doc__)
    parser.add_argument("codes", nargs="*", help="try only these, and leave the report as it is")
    codes = parser.parse_args().codes
    if unknown := set(codes) - {case.code for case in lint_cases.CASES}:
        parser.error(f"there is no case for {min(unknown)}")
    cases = [case for case in lint_cases.CASES if case.code in codes or not codes]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        bases = sources(scratch)
        pairs = [case.build(bases[case.base], scratch / str(n)) for n, case in enumerate(cases)]
        jobs = [
            json.dumps({"model": str(model)} | case.flags)
            for case, pair in zip(cases, pairs, strict=True)
            for model in pair
        ]
        seen = in_vllm(jobs, scratch / "jobs")
        rows = []
        for case, (faulty, twin), *both in zip(cases, pairs, seen[::2], seen[1::2], strict=True):
            keywords = case.flags | {"reference": twin if case.is_drift else None}
            report = quantcheck.lint(faulty, config=os.devnull, progress=False, **keywords)
            found = next(
                (finding for finding in report.findings if finding.code == case.code), None
            )
            predicted = f"{found.severity}, {found.evidence['effect']}" if found else "**nothing**"
            loads = f"**{both[1]['error'][:90]}**" if "error" in both[1] else "Loads"
            rows.append(
                f"| `{case.code}` | {case.what} | {predicted} | {outcome(*both)} | {loads} |"
            )
    installed = installed_versions("vllm")
    lines = [
        "# Lint's rules in real vLLM",
        "",
        f"Written by `scripts/lint-rules`. Each row loads a tiny checkpoint that lint flags, and a "
        f"twin that it passes, in bare vLLM {installed.get('vllm') or installed['vllm-cpu']} on a "
        "CPU, with plain torch where that has no kernel. A model that loads is held against its "
        "twin: logprobs of 47 tokens, the ids of a chat and of a long prompt, stopping, and "
        "sampling defaults.",
        "",
        "| Rule | Fault | Lint says | vLLM, on the flagged one | On its twin |",
        "|---|---|---|---|---|",
        *rows,
    ]
    print("\n".join(lines))
    if not codes:
        (store.ROOT / "reports/lint-rules.md").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
