"""The parent's side of an engine that stays loaded."""

import weakref
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from quantcheck._errors import QuantcheckError
from quantcheck._recording.logs import new_log
from quantcheck._runner.job import Job, OnProgress, failure, scrub_log
from quantcheck._runner.process import Child
from quantcheck._scratch import scratch_folder

_Reply = TypeVar("_Reply", bound=BaseModel)


class LiveEngine:
    """It starts when it is first needed, and again after it was ended or interrupted."""

    def __init__(self, job: Job, logs: Path) -> None:
        self._job, self._logs, self._held = job, logs, ExitStack()
        self._running: tuple[Child, Path] | None = None
        weakref.finalize(self, self._held.close)

    def start(self, on_progress: OnProgress) -> None:
        if self._running is None:
            path = self._held.enter_context(scratch_folder()) / "job.json"
            path.write_text(self._job.model_dump_json(), encoding="utf-8")
            log = new_log(self._logs, "explore")
            self._held.callback(scrub_log, self._job, log)
            module, is_local = "quantcheck._runner.explore.child", self._job.flags.is_on_one_machine
            child = Child(
                module,
                [str(path)],
                log,
                path.parent,
                is_local,
                shares_cores=True,
                variables=self._job.flags.environment,
            )
            self._running = self._held.enter_context(child), log
            self._reply(None, on_progress)

    def ask(self, message: BaseModel, kind: type[_Reply], on_progress: OnProgress) -> _Reply:
        self.start(on_progress)
        return kind.model_validate_json(self._reply(message, on_progress))

    def tell(self, message: BaseModel) -> None:
        """One that has no reply. It is worked on meanwhile, if the engine is running."""
        if self._running is not None:
            self._running[0].send(message.model_dump_json())

    def end(self) -> None:
        self._running = None
        self._held.close()

    def _reply(self, message: BaseModel | None, on_progress: OnProgress) -> str:
        assert self._running is not None
        child, log = self._running
        try:
            if message is not None:
                child.send(message.model_dump_json())
            ending = child.follow(on_progress)
            said = ending.last_event
            if not said.keys() & {"reply", "declined"}:
                scrub_log(self._job, log)
                crash = failure(self._job, ending, log)
                raise QuantcheckError(
                    f"{self._job.source} failed while {crash.stage}: {crash.error} The log is {log}"
                )
        except BaseException:
            # It may be in the middle of a request.
            self.end()
            raise
        if "declined" in said:
            raise QuantcheckError(self._job.scrubbed(said["declined"]))
        return str(said["reply"])
