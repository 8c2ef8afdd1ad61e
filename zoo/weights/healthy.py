"""False alarms on healthy checkpoints."""

from zoo import cases, store
from zoo.architectures import ARCHITECTURES
from zoo.families import checkpoints as families
from zoo.scorecard import cells, rule
from zoo.weights import checkpoints
from zoo.weights.judging import SOURCES, check


def _cell(result):
    alarms = [
        f"**{problem.severity}** `{problem.code}` at {problem.modules[0]}"
        for problem in result.problems
    ]
    left = [f"{len(result.not_judged)} not judged"] if result.not_judged else []
    return "; ".join([*alarms, *left]) or "clean"


def _table(first_columns, pairs):
    """`pairs` is {the cells of the first columns: (the reference's folder, the checkpoint's)}."""
    results = {key: [check(*pair, source) for source in SOURCES] for key, pair in pairs.items()}
    files, recording = (
        sum(bool(both[index].problems) for both in results.values()) for index in range(2)
    )
    header = [*first_columns, "Matrices", "From files", "From a recording"]
    return [
        f"Of {len(results)} checkpoints, {files} fail or warn from the files, and {recording} from "
        "a recording.",
        "",
        cells(*header),
        rule(len(header)),
        *(cells(*key, both[0].matrices, *map(_cell, both)) for key, both in results.items()),
    ]


def recipes_section(args):
    pairs = {
        (checkpoints.title(name), checkpoints.TITLES[recipe]): (checkpoints.reference(name), folder)
        for name in args.models
        for recipe, folder in checkpoints.quantized(name, args.calibration).items()
    }
    return _table(["Model", "Recipe"], pairs)


def zoo_section(args):
    healthy = {store.MODEL: cases.HEALTHY} | {model: own[0] for model, own in cases.UNTUNED.items()}
    pairs = {
        (model.partition("/")[2], name): (
            store.reference(model),
            store.quantized(recipe, calibration=args.calibration, model=model)[recipe],
        )
        for model, own in healthy.items()
        for name, (recipe, _) in own.items()
        if recipe
    }
    return _table(["Model", "Case"], pairs)


def families_section(_):
    pairs = {(family, families.RECIPES[family]): families.build(family) for family in ARCHITECTURES}
    return _table(["Family", "Recipe"], pairs)
