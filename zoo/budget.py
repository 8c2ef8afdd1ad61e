"""What `repair --max-kl` keeps in 16 bits, against other choices of the same size.

It writes reports/budget.md.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

import quantcheck
from benchmark.sections import write_section
from benchmark.timing import table
from quantcheck._checkpoint.schemes import display_scheme
from quantcheck._options.presets import PRESETS
from quantcheck._prompts.sources import load_prompts
from zoo import store
from zoo.command import quantcheck as command
from zoo.run import RUNNER

_MODELS = (store.MODEL, store.GRANITE)
_DRAWS, _UNSEEN = 3, 20
# The budget, as a share of the model's KL.
_SHARE = 0.6


def unseen_rows():
    """Rows of the built-in prompts that `quick` lacks, less the long ones."""
    seen = {prompt.preview for prompt in load_prompts(None, PRESETS["quick"])}
    rest = (
        prompt for prompt in load_prompts(None, PRESETS["standard"]) if prompt.preview not in seen
    )
    rows = (prompt.model_dump(include={"text", "messages"}, exclude_none=True) for prompt in rest)
    return [row for row in rows if len(json.dumps(row)) < 1000][:_UNSEEN]


def best_within(size, ranking):
    """The modules of the highest-ranked groups that fit in `size` bytes."""
    for group in ranking:
        if group["added_bytes"] <= size:
            size -= group["added_bytes"]
            yield from group["modules"]


def section(model, scratch):
    folder = store.quantized("w4a16", model=model)["w4a16"]
    first = command("compare", model, folder, "--preset", "quick", runner=RUNNER)
    advice, depth = first["loss_sources"]["evidence"], len(first["layers"])
    budget, out = round(_SHARE * first["logits"]["kl_mean"], 3), scratch / "repaired"
    flags = ("--out", out, "--preset", "quick", "--max-kl", budget)
    repaired = command("repair", model, folder, *flags, runner=RUNNER)
    print(repaired["stdout"], flush=True)
    repair, count = repaired["repair"], len(advice["layers"])
    layers = {
        "The ignore list that `compare` prints": advice["layers"],
        "First and last layers": [*range(count // 2), *range(depth - (count + 1) // 2, depth)],
        **{
            f"Random layers, seed {n}": random.Random(n).sample(range(depth), count)
            for n in range(_DRAWS)
        },
    }
    choices = {name: [f"layers.{layer}" for layer in indices] for name, indices in layers.items()}
    with quantcheck.explore(model, folder, prompts=unseen_rows(), progress=False) as lab:
        found = {name: lab.restore(globs) for name, globs in choices.items()}
        listed = next(iter(found.values()))
        found = {
            "`repair`'s ranking": lab.restore(best_within(listed.added_bytes, repair["ranking"]))
        } | found
    rows = [
        (
            name,
            ", ".join(map(str, sorted(layers.get(name, [])))),
            f"{what_if.added_bytes / 1e6:.1f}",
            f"{what_if.kl:.3f}",
            f"{what_if.kl / listed.kl:.2f}",
        )
        for name, what_if in found.items()
    ]
    (step,) = (step for step in repair["steps"] if step["groups"] == repair["groups"])
    return [
        f"Its format is {display_scheme(first['run']['format'])}.",
        "",
        *table(
            ("Kept in 16 bits", "Layers", "Added MB", "KL on unseen prompts", "Against the list"),
            [
                (
                    "Nothing",
                    "",
                    "0",
                    f"{listed.kl_before:.3f}",
                    f"{listed.kl_before / listed.kl:.2f}",
                ),
                *rows,
            ],
        ),
        "",
        f"Under `--max-kl {budget}`, from {first['logits']['kl_mean']:.3f}, it kept "
        f"{repair['groups']} of {len(repair['ranking'])} groups, for "
        f"{step['added_bytes'] / 1e6:.1f} MB. "
        f"The what-if's KL was {step['kl']:.4f}, and that of the checkpoint then written "
        f"{repaired['logits']['kl_mean']:.4f}. Its verdict was `{repaired['verdict']}`.",
    ]


def main():
    parser = argparse.ArgumentParser(prog="scripts/budget", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=_MODELS, default=_MODELS)
    opening = (
        "# Mixed-precision search\n\nWritten by `scripts/budget`, in vLLM on a CPU. Every choice "
        f"was made on the `quick` prompts, and is measured as a what-if on {len(unseen_rows())} "
        "others. `repair`'s ranking fills the size that the ignore list takes. The method was "
        "developed on SmolLM2, and not on Granite.\n"
    )
    for model in parser.parse_args().models:
        with tempfile.TemporaryDirectory() as scratch:
            lines = section(model, Path(scratch))
        write_section(store.ROOT / "reports/budget.md", opening, _MODELS, model, lines)


if __name__ == "__main__":
    main()
