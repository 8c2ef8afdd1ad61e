"""What probing every expert adds to a comparison."""

from benchmark.stages import timed_stages
from benchmark.timing import table
from zoo import store

TITLE = "Experts"
_STAGES = {
    "probing experts": "Running each expert through the engine's kernel",
    "reading the experts' files": "Each expert's projections, from the files",
}


def section(*_):
    quantized = store.quantized("w8a8", model=store.GRANITE)["w8a8"]
    timed = timed_stages(store.GRANITE, quantized)
    timed.report.assert_ok()
    whole, stages = timed.seconds, timed.stages
    parts = {title: stages[stage] for stage, title in _STAGES.items()}
    rest = whole - sum(parts.values())
    rows = {"The rest of the run": rest, **parts, "Both": whole - rest}
    return [
        f"`compare --preset quick` with an empty cache, once, on {store.GRANITE} (768 experts) and "
        "its W8A8 copy. Each stage is timed by the progress that it reports, in both models.",
        "",
        *table(
            ("Stage", "Seconds", "Against the rest"),
            [(title, f"{seconds:.0f}", f"{seconds / rest:.2f}") for title, seconds in rows.items()],
        ),
    ]
