"""The RTN baseline against real exports. It writes reports/rtn.md, and can be resumed."""

import argparse
import json
import os
import shutil
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import quantcheck
from benchmark.timing import table
from quantcheck._checkpoint.packing import pack_int32
from quantcheck._judge.judge import judge
from quantcheck._judge.rtn import is_above_rtn, standing
from quantcheck._options.gate import Gate
from zoo import cases, frozen, store, warm
from zoo.editing import Copy

SAVED, REPORT = store.ROOT / ".cache/rtn", store.ROOT / "reports/rtn.md"
EVIDENCE = store.ROOT / "tests/checks/rtn/evidence.json.xz"
FROZEN = ("smol-w4a16", "smol-w8a16+cache", "smol-rotated", "granite-experts-nvfp4")
_NAMES = {
    "w8a8": "W8A8",
    "fp8": "FP8 dynamic",
    "w4a16": "W4A16, group 32",
    "w4a16-128": "W4A16, group 128",
    "nvfp4": "NVFP4",
    "w8a16": "W8A16",
}


class Model(NamedTuple):
    source: str
    recipes: tuple[str, ...]
    # What stays in 16 bits, if its exports are not the zoo's own.
    ignored: tuple[str, ...] | None = None
    note: str = ""
    # Its recipes that are not plain RTN: (title, recipe).
    others: tuple[tuple[str, str], ...] = ()


_POWERS_OF_TWO = "powers-of-two"
_WORSE = (
    ("W4A16, with each scale rounded up to a power of two", _POWERS_OF_TWO),
    ("SmoothQuant at strength 1, then W4A16", "smoothed-int4"),
)
_FOUR = ("w8a8", "fp8", "w4a16-128", "nvfp4")
MODELS = {
    # Its hidden size is no multiple of 128.
    "smol": Model(store.MODEL, ("w8a8", "fp8", "w4a16", "nvfp4", "w8a16", "w8a16+cache")),
    "granite-experts": Model(
        store.GRANITE, _FOUR, ("re:.*router.*", "re:.*self_attn.*"), ", experts only"
    ),
    "olmo": Model(store.OLMO, _FOUR, (), others=_WORSE),
    "pythia": Model(store.PYTHIA, ("w8a16", "w4a16")),
}


def _with_power_of_two_scales(reference, export, target):
    """Quantize an INT4 export again, with each scale rounded up to a power of two."""
    weights, copy = Copy(reference).tensors, Copy(export)
    for module in (name.rpartition(".")[0] for name in list(copy.tensors) if "_packed" in name):
        scales = copy.scales(module)
        scales.copy_(scales.float().log2().ceil().exp2())
        groups = weights[f"{module}.weight"].float().unflatten(1, (scales.shape[1], -1))
        codes = (groups / scales[..., None]).round().clamp(-8, 7).flatten(1).int() + 8
        copy.tensors[f"{module}.weight_packed"] = pack_int32(codes, 4, 1)
    return copy.save(target)


def _export(name, recipe, calibration):
    model, folder = MODELS[name], store.ROOT / f".cache/checkpoints/{name}-{recipe}"
    if recipe == _POWERS_OF_TWO and not folder.exists():
        export = _export(name, "w4a16-128", calibration)
        return _with_power_of_two_scales(store.reference(model.source), export, folder)
    if model.ignored is None:
        return store.quantized(recipe, calibration=calibration, model=model.source)[recipe]
    options = ["--samples", "4", *(arg for entry in model.ignored for arg in ("--ignore", entry))]
    return store.quantize(store.reference(model.source), {recipe: folder}, None, options)[recipe]


def _results(name, case, calibration):
    """Judge a case's evidence, which is measured if it was not saved."""
    saved, (recipe, with_cache, _) = SAVED / f"{name}-{case}.json", case.partition("+cache")
    if not saved.exists():
        export = _export(name, recipe, calibration)
        with frozen.noting() as noted, warm.forking() if warm.can_fork() else nullcontext():
            quantcheck.compare(
                MODELS[name].source,
                export,
                preset="quick",
                kv_cache_dtype="fp8" if with_cache else None,
                config=os.devnull,
                progress=False,
            )
        saved.write_text(json.dumps(noted[0]))
    return judge(frozen.ADAPTER.validate_json(saved.read_text()), Gate())


def _figures(results):
    """Both KLs, and how the run was judged."""
    logits = results.logits
    flagged = [one.severity for one in results.findings if one.code == "kl-above-rtn"]
    judged = standing(logits).partition(",")[0] + (f": it {flagged[0]}s" if flagged else "")
    return f"{logits.kl_mean:.3g}", f"{logits.kl_rtn:.3g}", judged, results.verdict


def _export_row(name, case, results):
    model, (recipe, with_cache, _) = MODELS[name], case.partition("+cache")
    kl, kl_rtn, *judged = _figures(results)
    return (
        model.source.rpartition("/")[2] + model.note,
        _NAMES[recipe] + (", FP8 KV cache" if with_cache else ""),
        *(kl, kl_rtn, f"{results.logits.kl_rtn / results.logits.kl_mean - 1:+.0%}"),
        *(f"{results.logits.kl_floor:.2g}", *judged),
    )


def _other_row(name, results):
    kl, kl_rtn, *judged = _figures(results)
    excess = ", ".join(f"`{one.name}`" for one in results.logits.rtn.excess)
    ratio = f"×{results.logits.kl_mean / results.logits.kl_rtn:.2f}"
    return name, kl, kl_rtn, ratio, *judged, excess if is_above_rtn(results.logits) else ""


def _rows(names, calibration):
    """Yield each row, after whether it is of an RTN export."""
    for name in names:
        for case in MODELS[name].recipes:
            yield True, _export_row(name, case, _results(name, case, calibration))
        others = dict(MODELS[name].others)
        if MODELS[name].source == store.MODEL:
            for title, (recipe, flags) in cases.HEALTHY.items():
                if recipe and recipe + "+cache" * bool(flags) not in MODELS[name].recipes:
                    others[title] = recipe
        for title, recipe in others.items():
            label = f"{MODELS[name].source.rpartition('/')[2]}: {title}"
            yield False, _other_row(label, _results(name, recipe, calibration))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"to measure alone: {', '.join(MODELS)}")
    parser.add_argument("--calibration", type=Path, help="a text file, for SmolLM2's recipes")
    parser.add_argument("--fresh", action="store_true", help="forget the results kept so far")
    parser.add_argument("--freeze", action="store_true", help="save some evidence for the tests")
    args = parser.parse_args()
    calibration = args.calibration and args.calibration.resolve()
    if args.fresh:
        shutil.rmtree(SAVED, ignore_errors=True)
    SAVED.mkdir(parents=True, exist_ok=True)
    rows = {True: [], False: []}
    for is_export, row in _rows(args.models or MODELS, calibration):
        rows[is_export].append(row)
        print(*row, sep=" | ", flush=True)
    if args.freeze:
        kept = {name: json.loads((SAVED / f"{name}.json").read_text()) for name in FROZEN}
        frozen.save(kept, EVIDENCE)
    if args.models:
        return
    run, judged = _results("smol", "w8a8", calibration).run, ("Against RTN", "Verdict")
    lines = [
        "# The RTN baseline",
        "",
        "Written by `scripts/rtn`. Each row is `quantcheck compare --preset quick` in vLLM "
        f"{run.version} on {run.device}. One recording of each model gives all of its baselines.",
        "",
        "## Round-to-nearest exports",
        "",
        "These are llm-compressor's. The target is to be within 30% of the export's KL. The "
        "method and its one constant were set on SmolLM2. The other models are not wholly "
        "unseen: the pass in INT4 was added once OLMo's W4A16 had come out 33% high.",
        "",
        *table(
            ("Model", "Export", "`kl_mean`", "`kl_rtn`", "Off by", "Floor", *judged), rows[True]
        ),
        "",
        "## Other recipes",
        "",
        "SmolLM2's are the rest of the zoo's healthy checkpoints. The last column has the "
        "projections that `kl-above-rtn` names.",
        "",
        *table(("Recipe", "`kl_mean`", "`kl_rtn`", "Ratio", *judged, "Excess in"), rows[False]),
    ]
    REPORT.write_text("\n".join(lines) + "\n", "utf-8")


if __name__ == "__main__":
    main()
