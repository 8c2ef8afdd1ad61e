"""Measure speed and memory, and write reports/benchmark.md. It needs a quiet machine.

Sections that are not asked for stay in the report as they are.
"""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

from benchmark import (
    baseline,
    experts,
    exploring,
    images,
    linting,
    more_experts,
    scaling,
    scoring,
    served,
    streaming,
    traffic,
    weights,
    whole_run,
    wide,
)
from benchmark.sections import write_section
from zoo import store

_MODULES = (
    *(linting, weights, scoring, whole_run, baseline, served, traffic, exploring, wide),
    *(experts, images, scaling, more_experts, streaming),
)
SECTIONS = {module.__name__.rpartition(".")[2]: module for module in _MODULES}
REPORT = store.ROOT / "reports/benchmark.md"
_OPENING = (
    "# Benchmark\n\nWritten by `scripts/benchmark`. Each ratio is of two figures from one run. No "
    "figure is from a GPU.\n"
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; default: all")
    parser.add_argument("--text", type=Path, help="WikiText-2's test split, for `scaling`")
    parser.add_argument("--llama-cpp", type=Path, help="the folder that holds llama-perplexity")
    parser.add_argument(
        "--presets", nargs="*", default=["quick", "standard"], help="for `whole_run` and `baseline`"
    )
    args = parser.parse_args()
    chosen = args.sections or list(SECTIONS)
    if unknown := set(chosen) - set(SECTIONS):
        parser.error(f"there is no section {min(unknown)}")
    if "scaling" in chosen and not (
        args.text and shutil.which("llama-perplexity", path=args.llama_cpp)
    ):
        parser.error("`scaling` needs --text, and llama-perplexity on the PATH or in --llama-cpp")
    for name in chosen:
        with tempfile.TemporaryDirectory(dir=store.ROOT / ".cache") as scratch:
            os.environ["QUANTCHECK_CACHE"] = str(Path(scratch, "cache"))
            lines = SECTIONS[name].section(Path(scratch), args)
        titles = [module.TITLE for module in SECTIONS.values()]
        write_section(REPORT, _OPENING, titles, SECTIONS[name].TITLE, lines)


if __name__ == "__main__":
    main()
