"""The smallest fault that is named at its place, by scheme and recipe."""

import random
from collections import Counter
from functools import partial

from zoo import weight_faults as edits
from zoo.editing import Copy
from zoo.scorecard import cells, rule
from zoo.weights import checkpoints, references
from zoo.weights.judging import FILES, RECORDING, SOURCES, check_copy, outcome

# title: (the edit, its factors from the largest down, whether it is in the embedding)
FAULTS = {
    "Module's gain": (edits.module_gain, (1.5, 1.2, 1.1, 1.05, 1.02), False),
    "One row's gain": (edits.row_gain, (2, 1.5, 1.2, 1.05), False),
    "One row zeroed": (partial(edits.row_gain, factor=0), (), False),
    "One column zeroed": (edits.column_zeroed, (), False),
    "One scale": (edits.one_scale, (4, 2), False),
    "One group zeroed": (edits.group_zeroed, (), False),
    "One embedding row reset": (edits.embedding_row_reset, (), True),
}
SWEPT = {
    "smol": (
        *("w8a8", "fp8", "w4a16", "w4a16-asymmetric", "nvfp4", "mse", "smoothed", "smoothed-gptq"),
        *("gptq", "gptqmodel-int4-actorder", "awq", "autoround", "rotated"),
    ),
    "pythia": ("w8a8", "w4a16", "gptq", "awq", "autoround"),
    "smolvlm": ("fp8", "smoothed", "gptq"),
    **dict.fromkeys(references.WIDE, ("w8a8", "fp8", "w4a16-128")),
}
_MOST_PLACES = 4


def _spread(modules, rng):
    """Some modules, no two of them of one kind or in one block."""
    chosen = {}
    for module in rng.sample(modules, len(modules)):
        block, _, role = module.rpartition(".")
        if block not in chosen and not any(other.endswith(role) for other in chosen.values()):
            chosen[block] = module
    return list(chosen.values())[:_MOST_PLACES]


def _outcomes(reference, folder, edit, is_embedding, seed, sources):
    """By source, count the outcomes of an edit that is made at several places at once."""
    copy, rng = Copy(folder), random.Random(seed)
    modules = _spread(edits.quantized_modules(copy), rng)
    if is_embedding:
        modules = [edits.embedding_of(copy)]
    places = [edit(copy, module, rng) for module in modules]
    found = {}
    for source, result in check_copy(reference, copy, sources).items():
        found[source] = Counter(outcome(result, place) for place in places)
        # A smoothed pair's other half is named with it.
        tied = {fault.matrix.module for fault in result.verdicts.faults if fault.matrix.partner}
        found[source].update("elsewhere" for _ in result.modules("fail") - tied - set(modules))
    return found


def _tally(counts):
    places = counts.total() - counts["elsewhere"]
    words = {"module": "in the module", "warned": "warned", "elsewhere": "blamed elsewhere"}
    notes = [f"{counts[key]} {word}" for key, word in words.items() if counts[key]]
    return ", ".join([f"**{counts['named']} of {places}**", *notes])


def _cells(reference, folder, title, seed):
    """By source, the smallest factor at which a fault is named, or how it did at the largest."""
    edit, factors, is_embedding = FAULTS[title]
    found, sources = {}, SOURCES
    for factor in factors or [None]:
        made = edit if factor is None else partial(edit, factor=factor)
        outcomes = _outcomes(reference, folder, made, is_embedding, f"{seed} {title}", sources)
        sources = [source for source, counts in outcomes.items() if set(counts) == {"named"}]
        for source, counts in outcomes.items():
            if source in sources:
                found[source] = "all" if factor is None else f"×{factor}"
            else:
                found.setdefault(source, _tally(counts))
        if not sources:
            break
    return found


def section(args):
    rows = {source: [] for source in SOURCES}
    for name in (name for name in SWEPT if name in args.models):
        folders = checkpoints.quantized(name, args.calibration, SWEPT[name])
        reference = references.with_small_vocabulary(checkpoints.reference(name), args.scratch)
        for recipe in SWEPT[name]:
            folder = references.with_small_vocabulary(folders[recipe], args.scratch)
            found = [_cells(reference, folder, title, f"{args.seed} {recipe}") for title in FAULTS]
            for source, own in rows.items():
                titles = checkpoints.title(name), checkpoints.TITLES[recipe]
                own.append(cells(*titles, *(cell[source] for cell in found)))
    header = [cells("Model", "Recipe", *FAULTS), rule(2 + len(FAULTS))]
    ladders = "; ".join(
        f"{title.lower()}, {', '.join(map(str, factors))}"
        for title, (_, factors, _) in FAULTS.items()
        if factors
    )
    return [
        f"Each fault is made at once in up to {_MOST_PLACES} random projections of different kinds "
        f"and blocks (2 in a synthetic layer), or in one row of the embedding, with seed "
        f"{args.seed}. It is named if the check fails at that module, gives that row or column, "
        "and blames no other module. A factor is the smallest at which all were named, going down "
        f"from the largest: {ladders}. A count is for the largest. A group is one row's; where a "
        "scale covers a whole row, it "
        f"is {edits.GROUP} weights. The vocabularies are cut to {references.VOCABULARY:,} tokens.",
        "",
        *("### From files", "", *header, *rows[FILES], ""),
        *("### From a recording", "", *header, *rows[RECORDING]),
    ]
