"""demo: a small real model, a healthy quantized copy, and a broken one."""

import os
from collections.abc import Iterator

from quantcheck._checkpoint.files import read_checkpoint
from quantcheck._checkpoint.locate import locate
from quantcheck._commands.compare import compare
from quantcheck._commands.planted import planted_copy
from quantcheck._report.report import Report
from quantcheck._scratch import scratch_folder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_BROKEN_MODULE, _FACTOR = "model.layers.7.mlp.down_proj", 10


def demo_steps(engine: str) -> Iterator[str | Report]:
    """Yield what to show, in order: a line that says what comes next, or a report."""
    yield f"Quantizing {MODEL} (270 MB, downloaded once) to int8, and breaking a copy."
    reference = read_checkpoint(locate(MODEL))
    with scratch_folder() as scratch:
        yield "1. The healthy copy."
        healthy = planted_copy(reference, scratch / "healthy", "W8A8", {})
        yield compare(MODEL, healthy, preset="quick", engine=engine, config=os.devnull)
        yield f"2. The same, with the scale of {_BROKEN_MODULE} multiplied by {_FACTOR}."
        broken = planted_copy(reference, scratch / "broken", "W8A8", {_BROKEN_MODULE: _FACTOR})
        yield compare(MODEL, broken, preset="quick", engine=engine, config=os.devnull)
