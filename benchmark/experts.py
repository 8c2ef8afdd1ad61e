"""What probing every expert adds to a comparison."""

from benchmark.stages import timed_stages
from benchmark.timing import table
from zoo import store

TITLE = "Experts"


def section(*_):
    quantized = store.quantized("w8a8", model=store.GRANITE)["w8a8"]
    timed = timed_stages(store.GRANITE, quantized)
    timed.report.assert_ok()
    probing = timed.stages["probing experts"]
    rest = timed.seconds - probing
    rows = {"The rest of the run": rest, "Running each expert through the engine's kernel": probing}
    return [
        f"`compare --preset quick` with an empty cache, once, on {store.GRANITE} (768 experts) and "
        "its W8A8 copy. Each stage is timed by the progress that it reports, in both models.",
        "",
        *table(
            ("Stage", "Seconds", "Against the rest"),
            [(title, f"{seconds:.0f}", f"{seconds / rest:.2f}") for title, seconds in rows.items()],
        ),
    ]
