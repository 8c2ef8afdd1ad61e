"""Score the `weights` check, with no engine, and write reports/weights.md.

Sections that are not asked for stay in the report as they are.
"""

import argparse
import tempfile
from pathlib import Path

from benchmark.sections import write_section
from zoo import store
from zoo.weights import broken, checkpoints, healthy, sweep

REPORT = store.ROOT / "reports/weights.md"
SECTIONS = {
    "recipes": ("Healthy checkpoints, by recipe", healthy.recipes_section),
    "zoo": ("The zoo's healthy checkpoints", healthy.zoo_section),
    "families": ("Healthy checkpoints, by family", healthy.families_section),
    "faults": ("The zoo's faults", broken.section),
    "sweep": ("The smallest fault that is named", sweep.section),
}
_OPENING = f"""# The weights check

Written by `scripts/weights`, with no engine: from both models' files, and from the sketches that \
a recording holds. Every checkpoint is made by a real quantizer. A model that is said to have so \
many layers is cut to its first ones, and the cut model is the reference. Those are calibrated on \
at most {checkpoints.SAMPLES} samples of 256 tokens, far fewer than usual. AWQ searches 10 \
ratios, and AutoRound takes 20 steps. llm-compressor's GPTQ goes in activation order. Groups are \
of 32 unless a recipe says otherwise. The families are tiny random models. A synthetic layer has \
heavy tails and outlier channels, and either the hidden size or the MLP width of Llama-70B.

The thresholds were set on SmolLM2, but for one: the coarseness from which a sketch fails an \
expert, which was raised after Granite's were seen. The other models were run while the check was \
built, and showed two bugs, so they are not wholly unseen.
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; default: all")
    parser.add_argument("--calibration", type=Path, help="a text; default: the built-in prompts")
    models = list(checkpoints.MODELS)
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--seed", type=int, default=0, help="draws the places of the sweep")
    parser.add_argument("--out", type=Path, default=REPORT)
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"there is no section {min(unknown)}")
    titles = [title for title, _ in SECTIONS.values()]
    with tempfile.TemporaryDirectory() as scratch:
        args.scratch = Path(scratch)
        for name in args.sections or SECTIONS:
            title, section = SECTIONS[name]
            write_section(args.out, _OPENING, titles, title, section(args))


if __name__ == "__main__":
    main()
