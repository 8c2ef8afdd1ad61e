"""What pictures add to a comparison."""

import re

from benchmark.stages import timed_stages
from benchmark.timing import table
from zoo import store

TITLE = "Pictures"


def section(*_):
    rows = []
    for model in (store.SMOLVLM, store.MODEL):
        quantized = store.quantized("w8a8", model=model)["w8a8"]
        alone = timed_stages(model, quantized, engine_args=["--language-model-only"])
        seeing = timed_stages(model, quantized)
        for it in (alone, seeing):
            it.report.assert_ok()
        without, whole, stages = alone.seconds, seeing.seconds, seeing.stages
        spent = sum(it for stage, it in stages.items() if re.search("pictures|tower", stage))
        rows.append(
            (model, f"{without:.0f}", f"{whole:.0f}", f"{whole / without:.2f}", f"{spent:.0f}")
        )
    return [
        "`compare --preset quick` with an empty cache on each model and its W8A8 copy, once as it "
        "is and once with `-- --language-model-only`. The last column sums the stages that run "
        "pictures or the tower. The text model has none, so its ratio shows the noise.",
        "",
        *table(("Model", "Text alone, s", "As it is, s", "Ratio", "In those stages, s"), rows),
    ]
