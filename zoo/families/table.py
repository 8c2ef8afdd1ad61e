"""The sweep's results as Markdown."""

from collections import Counter

from quantcheck._checkpoint.schemes import display_scheme
from zoo.families import checkpoints
from zoo.scorecard import cells, commits, rule

_MISSES = {"layer": "named in its layer, but not at its module", "missed": "**not named**"}


def is_healthy(result):
    return result["verdict"] == "pass" and not result["skipped"]


def row(result):
    counts, run = Counter(result["corruptions"].values()), result["run"]
    notes = ", ".join([*result["alarms"], *(f"skipped {check}" for check in result["skipped"])])
    return cells(
        result["family"],
        _engine(result),
        run["format"] and display_scheme(run["format"]),
        f"{result['verdict']} ({notes})" if notes else result["verdict"],
        counts.total(),
        counts.total() - counts["missed"],
        counts["module"],
    )


def _engine(result):
    if result["family"] in checkpoints.FILES_ONLY:
        return "none: lint and `weights`"
    engine = f"{result['run']['engine']} {result['run']['version']}"
    return f"{engine}, our own class" if result["family"] in checkpoints.STAND_INS else engine


def misses(result):
    return [
        f"- {result['family']}, `{name}`: {_MISSES[outcome]}"
        for name, outcome in result["corruptions"].items()
        if outcome in _MISSES
    ]


def write(results, seed):
    counts = Counter(outcome for result in results for outcome in result["corruptions"].values())
    total, caught = counts.total(), counts.total() - counts["missed"]
    run = results[0]["run"]
    lines = [
        "# Families",
        "",
        f"Written by `scripts/families {seed}`, on {run['device']}, with "
        f"the rules of {commits(results)}. Each family is a random model of {checkpoints.LAYERS} "
        "layers, 128 wide, and its quantized copy, which must pass with every check run. A random "
        "model's KL says nothing, so it has no budget. Then one tensor of each kind that the copy "
        f"stores is corrupted, one kind to a layer: floats by a gain of {checkpoints.GAIN}, "
        f"FP8 activation scales by {checkpoints.ACTIVATION_GAIN:,}, "
        "and integer or FP8 codes by reversing their rows. It is caught if a finding names its "
        "layer: a defect, or a warning for a `weight_shape` or `g_idx`, which vLLM does not "
        "read. The checks were developed on these families, and from deepseek_v4 on, on these "
        "very checkpoints.",
        "",
        "Where vLLM's class needs a GPU, the family's files are checked with no engine, and a "
        "model of our own passes its state between layers in the same way, in real vLLM: "
        "hyper-connections for DeepSeek-V4 and GLM-5 Next, attention-residuals for Kimi K3, and "
        "split-layers for MiniMax-M3. kimi_linear has K3's kinds of layer and its format.",
        "",
        f"- Healthy copies that pass with every check run: {sum(map(is_healthy, results))} of "
        f"{len(results)}.",
        f"- Corruptions caught: {caught:,} of {total:,} ({caught / total:.1%}).",
        f"- Named at their module: {counts['module']:,} ({counts['module'] / total:.1%}).",
        "",
        cells("Family", "Engine", "Format", "Healthy", "Corrupted", "Caught", "At the module"),
        rule(7),
        *map(row, results),
    ]
    if refused := [
        f"- {result['family']}: {result['refusal']}" for result in results if result["refusal"]
    ]:
        lines += ["", "## Where vLLM's CPU build can't run the reference", "", *refused]
    lines += [
        "",
        "## Misses",
        "",
        *([miss for result in results for miss in misses(result)] or ["None."]),
    ]
    return "\n".join(lines) + "\n"
