"""The parent's side of `protocol`: a job's engine in a child process, and why it failed."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import NoReturn, TypeVar

from pydantic import BaseModel

from quantcheck._errors import QuantcheckError
from quantcheck._progress import OnProgress
from quantcheck._recording.logs import new_log
from quantcheck._runner.crash import explain
from quantcheck._runner.job import EngineFailedError, Job
from quantcheck._runner.process import Child, Outcome, Startup
from quantcheck._runner.protocol import Failure, Refusal, Reply, Request, Start
from quantcheck._schema.measurements import Measurements

_Result = TypeVar("_Result", bound=BaseModel)


def run_job(job: Job, logs: Path, on_progress: OnProgress) -> Measurements:
    """Run a job in a process of its own. Raises what `EngineProcess` does."""
    with closing(EngineProcess(job, logs)) as process:
        result = process.start(on_progress)
    return Measurements.model_validate_json(result)


class EngineProcess:
    """A job's engine, with a new log in the folder `logs` each time that it starts.

    Its methods raise QuantcheckError for bad input, and EngineFailedError if the engine gave no
    result. No secret from the job's flags is in either, nor in the log once the engine has ended.
    """

    def __init__(self, job: Job, logs: Path) -> None:
        self._job, self._logs, self._cleanup = job, logs, ExitStack()
        self._child: Child | None = None
        weakref.finalize(self, self._cleanup.close)

    def start(self, on_progress: OnProgress) -> str:
        """Load the model and run the job's task. Gives its result as JSON, if it has one."""
        job = self._job
        self._log = new_log(self._logs, job.check or job.task)
        self._cleanup.callback(_scrub_log, job, self._log)
        child = _take_prewarmed(job) or Child(job.startup, self._log)
        self._child = self._cleanup.enter_context(child)
        outcome = self._exchange(Start(job.model_dump_json(), str(self._log)), on_progress)
        if not isinstance(outcome.message, Reply):
            self._fail(outcome)
        return outcome.message.body_json

    def ask(self, request: BaseModel, result: type[_Result], on_progress: OnProgress) -> _Result:
        """Send a request to a model that stays loaded, which is started if it is not running."""
        if self._child is None:
            self.start(on_progress)
        outcome = self._exchange(Request(request.model_dump_json()), on_progress)
        if isinstance(outcome.message, Refusal):
            raise QuantcheckError(self._job.scrubbed(outcome.message.reason))
        if not isinstance(outcome.message, Reply):
            self._fail(outcome)
        return result.model_validate_json(outcome.message.body_json)

    def tell(self, request: BaseModel) -> None:
        """Send a request that has no reply, if the engine is running. It is worked on meanwhile."""
        if self._child is not None:
            self._child.send(Request(request.model_dump_json()))

    def close(self) -> None:
        self._child = None
        self._cleanup.close()

    def _exchange(self, message: Start | Request, on_progress: OnProgress) -> Outcome:
        assert self._child is not None
        try:
            self._child.send(message)
            return self._child.receive(on_progress)
        except BaseException:
            # The child may be in the middle of the request.
            self.close()
            raise

    def _fail(self, outcome: Outcome) -> NoReturn:
        # The explanation quotes the log, so that must be scrubbed first.
        self.close()
        match outcome.message:
            case Refusal(reason):
                raise QuantcheckError(self._job.scrubbed(reason))
            case Failure(error) as failure:
                outcome = replace(
                    outcome, message=replace(failure, error=self._job.scrubbed(error))
                )
        raise EngineFailedError(explain(outcome, self._log, on_cpu=self._job.on_cpu))


def _scrub_log(job: Job, log: Path) -> None:
    """Mask the secrets that an engine has printed, once it has ended."""
    with suppress(OSError):
        text = log.read_text(encoding="utf-8", errors="replace")
        if (scrubbed := job.scrubbed(text)) != text:
            log.write_text(scrubbed, encoding="utf-8")


@contextmanager
def prewarmed(startup: Startup) -> Iterator[None]:
    """Have a child import the engine now, in the background, for the first job that it suits."""
    with ExitStack() as cleanup:
        cleanup.callback(_PREWARMED.reset, _PREWARMED.set(_Prewarmed(startup, cleanup)))
        yield


class _Prewarmed:
    def __init__(self, startup: Startup, cleanup: ExitStack) -> None:
        self._startup, self._cleanup = startup, cleanup
        self._child: Child | None = self._spawn()

    def take(self, job: Job) -> Child | None:
        if self._child is None or self._startup != job.startup or job.disk_offload:
            return None
        child = self._child
        # QUANT's run follows the reference's.
        self._child = self._spawn() if job.task == "record" else None
        return child if child.is_alive else None

    def _spawn(self) -> Child:
        return self._cleanup.enter_context(Child(self._startup))


_PREWARMED: ContextVar[_Prewarmed | None] = ContextVar("prewarmed", default=None)


def _take_prewarmed(job: Job) -> Child | None:
    waiting = _PREWARMED.get()
    return waiting.take(job) if waiting else None
