"""What images add to a comparison."""

import re

from benchmark.stages import timed_stages
from benchmark.timing import table
from zoo import store

TITLE = "Images"


def section(*_):
    rows = []
    for model in (store.SMOLVLM, store.MODEL):
        quantized = store.quantized("w8a8", model=model)["w8a8"]
        text_only = timed_stages(model, quantized, engine_args=["--language-model-only"])
        with_images = timed_stages(model, quantized)
        for timed in (text_only, with_images):
            timed.report.assert_ok()
        without, whole, stages = text_only.seconds, with_images.seconds, with_images.stages
        spent = sum(
            seconds for stage, seconds in stages.items() if re.search("picture|image|tower", stage)
        )
        rows.append(
            (model, f"{without:.0f}", f"{whole:.0f}", f"{whole / without:.2f}", f"{spent:.0f}")
        )
    return [
        "`compare --preset quick` with an empty cache on each model and its W8A8 copy, once as it "
        "is and once with `-- --language-model-only`. The last column sums the stages that run "
        "images or the vision tower. The text model has none, so its ratio shows the noise.",
        "",
        *table(("Model", "Text alone, s", "As it is, s", "Ratio", "In those stages, s"), rows),
    ]
