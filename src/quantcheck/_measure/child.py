"""The child process: `python -m quantcheck._measure.child JOB.json`."""

import gc
import os
import sys
import traceback
from contextlib import suppress
from pathlib import Path

from quantcheck._engines.crash import root_error
from quantcheck._engines.process import EventPipe
from quantcheck._errors import QuantcheckError
from quantcheck._measure.job import RESULT, Job


def main(job_path: Path) -> None:
    events = EventPipe()
    try:
        job = Job.model_validate_json(job_path.read_bytes())
        events.send(stage="starting the engine")
        if job.on_cpu and job.task != "compiled":
            # Even in eager mode vLLM compiles a helper of its sampler, which on a CPU takes
            # longer than the whole run, and needs a C++ compiler.
            os.environ.setdefault("TORCH_COMPILE_DISABLE", "1")
        # The imports make millions of objects that never die, and each collection walks them all.
        gc.disable()
        from quantcheck._measure.tasks import perform

        result = perform(job, events.send)
        job_path.with_name(RESULT).write_text(result.model_dump_json(), encoding="utf-8")
        events.send(finished=True)
    except (Exception, SystemExit) as error:
        # The log's disk may be what is full.
        with suppress(OSError):
            traceback.print_exc()
        if isinstance(error, QuantcheckError):
            events.send(refusal=str(error))
        else:
            events.send(crash=root_error(error))
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    # An engine's orderly shutdown can hang. The parent ends whatever is left.
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
