"""The reference's recording: taken from the cache, or made."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from quantcheck._engines.discovery import installed_versions
from quantcheck._errors import QuantcheckError
from quantcheck._measure.job import EngineFailedError, Job
from quantcheck._recording.store import Recording, cache_folder, cached_recording, recording_key
from quantcheck._schema.report import Model
from quantcheck._workflows.bench import Bench

# Raise this when a change to the passes makes earlier recordings hold something else.
_METHOD = 1


@contextmanager
def reference_recording(bench: Bench, job: Job, reference: Model) -> Iterator[Recording]:
    """Raises EngineFailedError if the machine is at fault, and QuantcheckError if REF is."""

    def record(folder: Path) -> None:
        try:
            bench.run("reference", job.model_copy(update={"recording": folder}))
        except EngineFailedError as failure:
            crash = failure.crash
            if crash.kind != "crash":
                raise
            raise QuantcheckError(
                f"The reference {job.source} crashed while {crash.stage}: {crash.error} "
                f"The log is {crash.log}"
            ) from None

    key = recording_key(
        {
            "method": _METHOD,
            "files": reference.files,
            "flags": job.flags.model_dump(exclude={"gpu_memory_utilization"}),
            "preset": job.preset.model_dump(),
            "prompts": [prompt.model_dump(exclude={"origin"}) for prompt in job.prompts],
            "engine": job.engine,
            "versions": installed_versions(job.engine),
            "hardware": bench.hardware.name,
        }
    )
    if bench.uses_cache:
        yield cached_recording(cache_folder() / "recordings", key, record)
    else:
        with tempfile.TemporaryDirectory(prefix="quantcheck-") as scratch:
            yield cached_recording(Path(scratch), key, record)
