"""The zoo's faults that lie in the weights, each at a few random places."""

import random
from collections import Counter
from functools import partial

from zoo import cases, faults, store, weight_faults
from zoo.editing import Copy
from zoo.scorecard import cells, rule
from zoo.weights import checkpoints, references
from zoo.weights.judging import FILES, RECORDING, SOURCES, check_copy

DRAWS = 2
_KINDS = {
    *("wrong scale", "zeroed scale", "every layer alike", "NaN scale", "bad rows", "bad group"),
    *("zero points", "packing", "misplaced tensors", "broken smoothing", "final norm"),
    *("embedding", "norm", "connector"),
}


def _in_weights(name):
    """A model's cases whose recipe it has here, as (what it is, recipe, fault)."""
    model = checkpoints.MODELS[name]
    broken = cases.BROKEN if model.source == store.MODEL else cases.UNTUNED[model.source][1]
    return [case[1:] for case in broken if case[0] in _KINDS and case[2] in model.recipes]


def _small_faults(reference):
    five_bits = partial(weight_faults.made_from_5_bits, reference=reference)
    finetune = partial(weight_faults.made_from_another_finetune, reference=reference)
    return [
        ("two embedding rows reset", "w8a8", weight_faults.embedding_rows_reset),
        ("made from 5-bit weights", "w8a8", five_bits),
        ("made from a fine-tune, 3% away", "w8a8", finetune),
        ("made from a fine-tune, 1% away", "w8a8", partial(finetune, size=0.01)),
        ("four columns zeroed", "w8a8", weight_faults.columns_zeroed),
        ("four columns zeroed", "gptq", weight_faults.columns_zeroed),
        ("one group x2 in every other layer", "rotated", weight_faults.one_group_doubled),
        ("one row's scales garbled", "w4a16", weight_faults.scales_garbled),
        ("norm smoothed alone", "awq", faults.uncompensated_norm),
    ]


def _outcomes(reference, folder, fault, seed):
    """Make one fault, and return its outcome from each source."""
    copy = Copy(folder)
    modules = set(fault(copy, random.Random(seed)))
    return [_outcome(result, modules) for result in check_copy(reference, copy).values()]


def _outcome(result, modules):
    if failed := result.modules("fail"):
        return "named" if modules & failed else "elsewhere"
    if modules & result.modules("warn"):
        return "warned"
    return "not judged" if modules & result.not_judged else "missed"


def _cell(outcomes):
    others = Counter(outcome for outcome in outcomes if outcome != "named")
    return ", ".join(f"**{count} {outcome}**" for outcome, count in others.items()) or "all"


def section(args):
    rows, named = [], Counter()
    for name in (name for name in ("smol", "pythia", "granite") if name in args.models):
        folders = checkpoints.quantized(name, args.calibration)
        reference = references.with_small_vocabulary(checkpoints.reference(name), args.scratch)
        extra = _small_faults(reference) if name == "smol" else []
        for what, recipe, fault in _in_weights(name) + extra:
            folder = references.with_small_vocabulary(folders[recipe], args.scratch)
            seeds = (f"{args.seed} {draw} {what}" for draw in range(DRAWS))
            drawn = [_outcomes(reference, folder, fault, seed) for seed in seeds]
            by_source = dict(zip(SOURCES, zip(*drawn, strict=True), strict=True))
            named.update({source: own.count("named") for source, own in by_source.items()})
            title = checkpoints.title(name), checkpoints.TITLES[recipe]
            rows.append(cells(*title, what, *map(_cell, by_source.values())))
    return [
        f"Each fault is drawn {DRAWS} times, with seed {args.seed}. Of {DRAWS * len(rows)}, "
        f"{named[FILES]} fail at a module that was changed, and {named[RECORDING]} do from a "
        f"recording. The vocabularies are cut to {references.VOCABULARY:,} tokens.",
        "",
        cells("Model", "Recipe", "Fault", "Named from files", "From a recording"),
        rule(5),
        *rows,
    ]
