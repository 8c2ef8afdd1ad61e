"""One engine run: what it is told, and how the parent starts it."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from quantcheck._errors import QuantcheckError
from quantcheck._options.flags import EngineFlags
from quantcheck._options.presets import Preset
from quantcheck._prompts.rows import Prompt
from quantcheck._prompts.sources import load_prompts
from quantcheck._recording.logs import new_log
from quantcheck._recording.manifest import Sequence
from quantcheck._runner.crash import explain
from quantcheck._runner.process import Child, Ending, run_child
from quantcheck._schema.engines import Mode
from quantcheck._schema.measurements import Crash, Measurements
from quantcheck._schema.report import Model
from quantcheck._scratch import scratch_folder

OnProgress = Callable[[str, float | None], None]
Task = Literal["record", "compare", "smoke", "check", "follow", "explore"]
RESULT = "result.json"
_CHILD = "quantcheck._runner.child"


class Startup(NamedTuple):
    """What a process must know before it imports an engine."""

    engine: str
    # Even in eager mode vLLM compiles a helper of its sampler, which on a CPU takes longer than the
    # whole run, and needs a C++ compiler.
    is_uncompiled: bool
    is_on_one_machine: bool
    # Those of a pasted command.
    variables: tuple[tuple[str, str], ...] = ()


class Job(BaseModel):
    task: Task
    engine: str
    on_cpu: bool
    source: str
    folder: Path
    flags: EngineFlags
    preset: Preset
    prompts: list[Prompt] = []
    # For `check`: the check that has this run to itself, and the mode that it needs.
    check: str | None = None
    mode: Mode = "eager"
    # Written by `record`, and read by `compare` and `check`.
    recording: Path | None = None
    # For `compare`: where the files of the reference's processor are.
    reference_folder: Path | None = None
    # For `record`: what the recording says it is of, and whether its layers stay on disk.
    identity: Model | None = None
    streamed: bool = False
    # For `record`: keys of the manifest that earlier runs of the reference measured.
    recorded: dict[str, Any] = {}
    # For `follow`: another model's answers, whose hidden states go to `recording`.
    followed: list[Sequence] = []
    # For a rerun: the flags of the run that it is to explain.
    failed_flags: EngineFlags | None = None
    # What must hold for the run that follows, checked before this engine starts.
    next_flags: EngineFlags | None = None
    next_context: int | None = None

    @property
    def startup(self) -> Startup:
        is_uncompiled = self.on_cpu and self.mode != "compiled"
        return Startup(
            self.engine, is_uncompiled, self.flags.is_on_one_machine, self.flags.environment
        )

    def scrubbed(self, text: str) -> str:
        """An engine's text, without the secrets in any flags that it was given."""
        for flags in filter(None, (self.flags, self.next_flags, self.failed_flags)):
            text = flags.scrubbed(text)
        return text


class EngineFailedError(Exception):
    def __init__(self, crash: Crash) -> None:
        super().__init__(crash.error)
        self.crash = crash


def speculating(job: Job) -> Job:
    """On the built-in chats, which are enough for a test between two models."""
    chats = [it for it in load_prompts(None, job.preset) if it.messages]
    return job.model_copy(
        update={"task": "check", "check": "speculation", "mode": "speculative", "prompts": chats}
    )


def run_job(job: Job, logs: Path, on_progress: OnProgress) -> Measurements:
    """Raises QuantcheckError for bad input, and EngineFailedError if the engine gave no result."""
    log = new_log(logs, job.check or job.task)
    with scratch_folder() as scratch:
        path = Path(scratch, "job.json")
        path.write_text(job.model_dump_json(), encoding="utf-8")
        spare = waiting.taken_for(job) if (waiting := _SPARE.get()) else None
        try:
            ending = run_child(
                _CHILD,
                path,
                log,
                one_machine=job.startup.is_on_one_machine,
                on_progress=on_progress,
                spare=spare,
                variables=job.flags.environment,
            )
        finally:
            scrub_log(job, log)
        if not ending.last_event.get("finished"):
            raise EngineFailedError(failure(job, ending, log))
        return Measurements.model_validate_json(Path(scratch, RESULT).read_bytes())


def failure(job: Job, ending: Ending, log: Path) -> Crash:
    """Why a job gave no result, with no secret in it. Raises QuantcheckError for bad input."""
    event = ending.last_event
    event = event | {key: job.scrubbed(event[key]) for key in event.keys() & {"refusal", "crash"}}
    if refusal := event.get("refusal"):
        raise QuantcheckError(refusal)
    return explain(replace(ending, last_event=event), log, on_cpu=job.on_cpu)


def scrub_log(job: Job, log: Path) -> None:
    """Mask the secrets that an engine has printed, once it has ended."""
    with suppress(OSError):
        text = log.read_text(encoding="utf-8", errors="replace")
        if (scrubbed := job.scrubbed(text)) != text:
            log.write_text(scrubbed, encoding="utf-8")


@contextmanager
def prewarmed(startup: Startup) -> Iterator[None]:
    """A process imports the engine now, beside whatever comes before the job."""
    with ExitStack() as held:
        held.callback(_SPARE.reset, _SPARE.set(_Spare(startup, held)))
        yield


class _Spare:
    def __init__(self, startup: Startup, held: ExitStack) -> None:
        self._startup, self._held = startup, held
        self._child: Child | None = self._started()

    def taken_for(self, job: Job) -> Child | None:
        if self._child is None or self._startup != job.startup or job.streamed:
            return None
        # QUANT's run follows the reference's.
        taken, self._child = self._child, self._started() if job.task == "record" else None
        return taken if taken.is_alive else None

    def _started(self) -> Child:
        engine, is_uncompiled, is_on_one_machine, variables = self._startup
        words = ["--stand-by", engine, str(is_uncompiled)]
        folder = self._held.enter_context(scratch_folder())
        child = Child(
            _CHILD, words, Path(os.devnull), folder, is_on_one_machine, variables=variables
        )
        return self._held.enter_context(child)


_SPARE: ContextVar[_Spare | None] = ContextVar("spare", default=None)
