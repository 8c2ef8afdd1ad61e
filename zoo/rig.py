"""vLLM 0.35 on a CPU: the official wheel's Python over the pinned CPU build's compiled kernels.

It has the V2 model runner and the Transformers backend for Llama, which is what GPU users get.
Triton's interpreter runs its kernels at about a second a token, so answers are short. This is a
test rig, not a way to serve. It writes reports/rig.md.
"""

import argparse
import importlib.util
import os
import shutil
import sys
import tempfile
from pathlib import Path

from zoo import faults, short, store
from zoo.command import places, quantcheck
from zoo.editing import Copy

OVERLAY = store.ROOT / ".cache/rig"
VERSION = "0.35.0"


def build_overlay():
    if (OVERLAY / "ready").exists():
        return
    shutil.rmtree(OVERLAY, ignore_errors=True)
    store.install("rig", OVERLAY)
    package, cpu_build = OVERLAY / "vllm", Path(importlib.util.find_spec("vllm").origin).parent
    for library in list(package.rglob("*.so")):
        library.unlink()
    for library in cpu_build.glob("_C*.so"):
        shutil.copy(library, package)
    # vLLM picks its platform by this suffix.
    for path in (package / "_version.py", OVERLAY / f"vllm-{VERSION}.dist-info/METADATA"):
        path.write_text(path.read_text("utf-8").replace(VERSION, f"{VERSION}+cpu"), "utf-8")
    with (package / "triton_utils/importing.py").open("a") as file:
        file.write("\nHAS_TRITON = True\n")
    (OVERLAY / "ready").touch()


def checks(scratch):
    """Yield each case: its name, its checkpoint, and the modules that must be named."""
    quantized = store.quantized("w8a8", "w4a16")
    yield "the reference itself", store.MODEL, []
    yield "healthy W8A8", quantized["w8a8"], []
    yield "healthy W4A16", quantized["w4a16"], []
    for variant in range(3):
        copy = Copy(quantized["w4a16"])
        ruined = faults.three_ruined_scales(copy, variant)
        name = "scales times " + ", ".join(map(str, ruined.values()))
        yield name, copy.save(scratch / str(variant)), list(ruined)
    copy = Copy(quantized["w4a16"])
    norm = faults.final_norm_times_8(copy, None)
    yield "final norm times 8", copy.save(scratch / "norm"), norm


def is_as_expected(name, report, modules):
    named = places(report)
    collapsed = any(finding["code"] == "entropy-collapse" for finding in report["findings"])
    return (
        sorted(named, key=str) == sorted(modules)
        and report["exit_code"] == int(bool(modules))
        and all(check["status"] != "skipped" for check in report["checks"])
        and (collapsed or not name.startswith("final norm"))
        and (name != "the reference itself" or report["logits"]["kl_mean"] < 1e-6)
    )


def main():
    argparse.ArgumentParser(prog="scripts/rig", description=__doc__).parse_args()
    build_overlay()
    paths = os.pathsep.join([str(OVERLAY), os.environ.get("PYTHONPATH", "")])
    env = os.environ | {"PYTHONPATH": paths, "TRITON_INTERPRET": "1"}
    rows, results = [], []
    with tempfile.TemporaryDirectory() as scratch:
        flags = short.flags(Path(scratch), new_tokens=3)
        for name, folder, modules in checks(Path(scratch)):
            report = quantcheck("compare", store.MODEL, folder, *flags, env=env)
            results.append(is_as_expected(name, report, modules))
            kl = (report["logits"] or {}).get("kl_mean")
            named = ", ".join(map(str, places(report)))
            cells = [name, "-" if kl is None else f"{kl:.4f}", report["verdict"], named or "none"]
            rows.append(f"| {' | '.join(cells)} | {'yes' if results[-1] else '**NO**'} |")
            print(rows[-1] if results[-1] else report["stdout"], flush=True)
    run = report["run"]
    lines = [
        "# vLLM 0.35 rig",
        "",
        f"Written by `scripts/rig`: vLLM {run['version']}, {run['quantized']['implementation']}, "
        f"on {run['device']}, {report['logits']['tokens']} scored tokens. The rig is the official "
        "wheel's Python, with its V2 model runner, over the CPU build's compiled kernels.",
        "",
        "| Checkpoint | KL | Verdict | Defects | As expected |",
        "|---|---|---|---|---|",
    ]
    (store.ROOT / "reports/rig.md").write_text("\n".join([*lines, *rows]) + "\n")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
