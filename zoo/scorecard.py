"""The zoo's results as Markdown."""

import math
import re

from zoo.command import defects

_EIGHT_BITS = (
    None,
    "w8a8",
    "w8a16",
    "smoothed",
    "fp8",
    "modelopt-fp8",
    "modelopt-fp8-kv",
    "quark-fp8",
)


def kl(result):
    """Mean KL, or infinity where there is none, so that a gate gets credit for crashes and NaN."""
    value = (result["report"]["logits"] or {}).get("kl_mean")
    return math.inf if value is None else value


def perplexity_ratio(result):
    logits = result["report"]["logits"] or {}
    value = logits.get("perplexity_quantized")
    return math.inf if value is None else value / logits["perplexity_reference"]


def named(result):
    """The module that a result's report gives as first divergent, or None."""
    return (result["report"]["first_divergent"] or {}).get("module")


def is_caught(result):
    return result["report"]["exit_code"] == 1 and bool(defects(result["report"]))


def has_right_layer(result):
    def layer(module):
        return re.sub(r"(\.\d+)\..*", r"\1", module or "")

    return layer(named(result)) == layer(result["place"][0])


def has_right_module(result):
    return named(result) in result["place"]


def is_right(result):
    return is_caught(result) and (not result["place"] or has_right_module(result))


def is_false_alarm(result):
    report = result["report"]
    return bool(defects(report) or named(result)) or report["verdict"] in ("fail", "inconclusive")


def row(result):
    report = result["report"]
    found = ", ".join(dict.fromkeys(defect["code"] for defect in defects(report))) or "none"
    size = f"{kl(result):.3f}" if math.isfinite(kl(result)) else "-"
    if "place" not in result:
        ratio = f"{perplexity_ratio(result):.2f}"
        floor = (report["logits"] or {}).get("kl_floor")
        size += "" if floor is None else f" ({floor:.2g})"
        return cells(
            result["name"], size, ratio, report["verdict"], found, result.get("smoke", "-")
        )
    place = _short(result["place"][0]) if result["place"] else "-"
    if len(result["place"]) > 1:
        place = "every projection"
    first = (result["name"], result["recipe"], place, size, found, _short(named(result) or "-"))
    return cells(*first, "yes" if is_right(result) else "**MISS**")


def write(healthy, by_seed, calibration):
    run = healthy[0]["report"]["run"]
    everything = [*healthy, *(result for results in by_seed.values() for result in results)]
    emulated = sorted(
        {name for result in everything for name in result["report"]["run"]["emulated"]}
    )
    missed = sum(bool(result["report"]["missed"]) for result in everything)
    lines = [
        "# Scorecard",
        "",
        f"Written by `scripts/zoo {' '.join(map(str, by_seed))}`. Each row is one run of "
        f"`quantcheck compare --preset quick` against one recording of "
        f"{run['reference']['source']}, "
        f"in vLLM {run['version']} on {run['device']}. Emulated there: "
        f"{', '.join(emulated) or 'nothing'}. Calibration text: {calibration}. Each seed draws new "
        "places for the faults; the kinds of fault were written beside the rules. The thresholds "
        "were tuned on this model. The last sections are of others.",
        "",
        cells("", *(f"seed {seed}" for seed in by_seed)),
        rule(1 + len(by_seed)),
    ]
    columns = [_summary(results, healthy) for results in by_seed.values()]
    lines += [cells(name, *(column[name] for column in columns)) for name in columns[0]]
    lines += [
        "",
        f"False alarms (a defect, a `first_divergent`, `fail` or `inconclusive`): "
        f"{sum(map(is_false_alarm, healthy))} of {len(healthy)} healthy checkpoints, "
        f"with the rules of {commits(healthy)}.",
        "",
        f"`compare` lacks a finding of `lint --reference` on {missed} of these {len(everything)}.",
        "",
        "A loss budget does not count as a catch. Each gate has the best thresholds that raise no "
        "false alarm: the worst healthy figure, one for 8 bits or more and one for fewer. A gate "
        "is credited with every checkpoint that does not load or gives NaN.",
        "",
        "## Healthy",
        "",
        *_HEALTHY_HEADER,
        *map(row, healthy),
    ]
    for seed, results in by_seed.items():
        lines += ["", f"## Broken, seed {seed}", "", *_BROKEN_HEADER, *map(row, results)]
    return "\n".join(lines) + "\n"


def untuned(by_model):
    """The sections for the models on which no threshold was tuned."""
    lines = []
    for model, (healthy, by_seed) in by_model.items():
        broken = [result for results in by_seed.values() for result in results]
        right = sum(map(is_right, broken))
        lines += [
            "",
            f"## {model}",
            "",
            f"No threshold was tuned on it. False alarms: {sum(map(is_false_alarm, healthy))} of "
            f"{len(healthy)}. Faults caught, and at their module if they have one: {right} of "
            f"{len(broken)}. The rules are those of {commits([*healthy, *broken])}.",
            *("", *_HEALTHY_HEADER, *map(row, healthy)),
            *("", *_BROKEN_HEADER, *map(row, broken)),
        ]
    return "\n".join(lines) + "\n"


def _summary(results, healthy):
    placed = [result for result in results if result["place"]]

    def share(test, among=results):
        return f"{sum(map(test, among))} of {len(among)}"

    def gate(measure):
        def catches(result):
            is_8_bit = result["recipe"] in _EIGHT_BITS
            alike = [other for other in healthy if (other["recipe"] in _EIGHT_BITS) == is_8_bit]
            return measure(result) > max(map(measure, alike))

        return share(catches)

    return {
        "Kinds of fault": len({result["kind"] for result in results}),
        "Load, stay finite, KL below 1": share(lambda result: kl(result) < 1),
        "**quantcheck fails it for a defect**": share(is_caught),
        "...and names the layer": share(has_right_layer, placed),
        "...and names the module": share(has_right_module, placed),
        "A KL gate fails it": gate(kl),
        "A perplexity gate fails it": gate(perplexity_ratio),
        "Rules of commit": commits(results),
    }


def commits(results):
    return ", ".join(dict.fromkeys(f"`{result['commit']}`" for result in results))


def _short(module):
    return module.removeprefix("model.").removeprefix("layers.")


def cells(*cells):
    return "| " + " | ".join(map(str, cells)) + " |"


def rule(columns):
    """The line under a Markdown table's header."""
    return "|" + "---|" * columns


_HEALTHY_HEADER = (
    cells("Checkpoint", "KL (floor)", "Perplexity ratio", "Verdict", "Defects", "`smoke`"),
    rule(6),
)
_BROKEN_HEADER = (
    cells("Fault", "In", "Place", "KL", "Defects", "First divergent", "Right"),
    rule(7),
)
