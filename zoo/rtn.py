"""The RTN baseline against real exports. It writes reports/rtn.md, and can be stopped and resumed."""

import argparse
import json
import shutil
from typing import NamedTuple

import quantcheck
from benchmark.timing import table
from quantcheck._judge.judge import judge
from quantcheck._judge.rtn import standing
from quantcheck._options.gate import Gate
from zoo import frozen, store

SAVED, REPORT = store.ROOT / ".cache/rtn", store.ROOT / "reports/rtn.md"
_NAMES = {
    "w8a8": "W8A8",
    "fp8": "FP8 dynamic",
    "w4a16": "W4A16, group 32",
    "w4a16-128": "W4A16, group 128",
    "nvfp4": "NVFP4",
    "w8a16": "W8A16",
    "smoothed-int4": "SmoothQuant at strength 1, then W4A16, group 128",
}


class Model(NamedTuple):
    source: str
    recipes: tuple[str, ...]
    # What stays in 16 bits, if its exports are not the zoo's own.
    ignored: tuple[str, ...] | None = None
    note: str = ""


_FOUR = ("w8a8", "fp8", "w4a16-128", "nvfp4")
MODELS = {
    # Its hidden size is no multiple of 128.
    "smol": Model(store.MODEL, ("w8a8", "fp8", "w4a16", "nvfp4", "w8a16", "w8a16+cache")),
    "granite-experts": Model(
        store.GRANITE, _FOUR, ("re:.*router.*", "re:.*self_attn.*"), ", experts only"
    ),
    "olmo": Model(store.OLMO, (*_FOUR, "smoothed-int4"), ()),
    "pythia": Model(store.PYTHIA, ("w8a16", "w4a16")),
}


def _export(name, model, recipe):
    if model.ignored is None:
        return store.quantized(recipe, model=model.source)[recipe]
    options = ["--samples", "4", *(arg for entry in model.ignored for arg in ("--ignore", entry))]
    target = {recipe: store.ROOT / f".cache/checkpoints/{name}-{recipe}"}
    return store.quantize(store.reference(model.source), target, None, options)[recipe]


def _results(name, model, case):
    """Judge a case's evidence, which is measured if it was not saved."""
    saved, (recipe, with_cache, _) = SAVED / f"{name}-{case}.json", case.partition("+cache")
    if not saved.exists():
        with frozen.noting() as noted:
            quantcheck.compare(
                model.source,
                _export(name, model, recipe),
                preset="quick",
                kv_cache_dtype="fp8" if with_cache else None,
                config="/dev/null",
                progress=False,
            )
        saved.write_text(json.dumps(noted[0]))
    return judge(frozen.ADAPTER.validate_json(saved.read_text()), Gate())


def _row(model, case, results):
    logits, (recipe, with_cache, _) = results.logits, case.partition("+cache")
    flagged = [one.severity for one in results.findings if one.code == "kl-above-rtn"]
    return (
        model.source.rpartition("/")[2] + model.note,
        _NAMES[recipe] + (", FP8 KV cache" if with_cache else ""),
        f"{logits.kl_mean:.3g}",
        f"{logits.kl_rtn:.3g}",
        f"{logits.kl_rtn / logits.kl_mean - 1:+.0%}",
        f"{logits.kl_floor:.2g}",
        standing(logits).partition(",")[0] + (f": `kl-above-rtn` {flagged[0]}s" if flagged else ""),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"to measure alone: {', '.join(MODELS)}")
    parser.add_argument("--fresh", action="store_true")
    args = parser.parse_args()
    if args.fresh:
        shutil.rmtree(SAVED, ignore_errors=True)
    SAVED.mkdir(parents=True, exist_ok=True)
    exports, others = [], []
    for name in args.models or MODELS:
        for case in MODELS[name].recipes:
            results = _results(name, MODELS[name], case)
            row = _row(MODELS[name], case, results)
            (others if case.startswith("smoothed") else exports).append(row)
            print(*row, results.verdict, sep=" | ", flush=True)
    if args.models:
        return
    headers = ("Model", "Export", "`kl_mean`", "`kl_rtn`", "Off by", "Floor", "Judged")
    run = results.run
    lines = [
        "# The RTN baseline",
        "",
        "Written by `scripts/rtn`. Each row is `quantcheck compare --preset quick` on an export of "
        f"llm-compressor's, in vLLM {run.version} on {run.device}. One recording of each model "
        "gives all of its baselines. The target is to be within 30% of the export's KL.",
        "",
        "## Round-to-nearest exports",
        "",
        *table(headers, exports),
        "",
        "## A recipe that is worse",
        "",
        *table(headers, others),
    ]
    REPORT.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
