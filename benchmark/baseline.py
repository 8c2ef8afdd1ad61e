"""What measuring the RTN baseline adds to a comparison."""

from benchmark.stages import timed_stages
from benchmark.timing import table
from zoo import store

TITLE = "The RTN baseline"


def section(_, args):
    quantized = store.quantized("w8a8")["w8a8"]
    rows = []
    for preset in args.presets:
        timed = timed_stages(store.MODEL, quantized, preset=preset)
        timed.report.assert_ok()
        rounding = {
            task: sum(seconds for stage, seconds in stages.items() if stage.startswith("rounding"))
            for task, stages in timed.by_task.items()
        }
        rest = timed.seconds - sum(rounding.values())
        added = (f"{rounding[task] / rest:+.0%}" for task in ("record", "compare"))
        rows.append((f"`{preset}`", f"{rest:.0f}", f"{rounding['record']:.1f}", *added))
    headers = ("Preset", "The rest of the run, s", "The baseline, s", "Cold", "In QUANT's run")
    return [
        f"`compare` with an empty cache, once, on {store.MODEL} and its W8A8 copy. Each stage is "
        "timed by the progress that it reports. The target is 20% of a cold run. A cached run has "
        "only QUANT's part.",
        "",
        *table(headers, rows),
    ]
