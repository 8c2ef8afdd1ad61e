"""The child process: `python -m quantcheck._runner.child [ENGINE]`.

It runs the job that it is sent, as `protocol` describes. Given ENGINE, it is prewarmed: it imports
that engine before it reads its job.
"""

import gc
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from pkgutil import resolve_name
from typing import NoReturn

from quantcheck._engines.registry import ENGINES
from quantcheck._errors import QuantcheckError, UnmeasurableError, describe, is_own_bug
from quantcheck._runner.crash import root_cause, root_error
from quantcheck._runner.job import Job
from quantcheck._runner.process import ParentPipe
from quantcheck._runner.protocol import Failure, Progress, Refusal, Reply, Request, Start


def main(engine_to_prewarm: str | None = None) -> NoReturn:
    parent = ParentPipe()
    # The imports make millions of objects that never die, and each collection walks them all.
    gc.disable()
    parent.send(Progress("starting the engine"))
    if engine_to_prewarm:
        _prewarm(engine_to_prewarm)
    answer: Reply | Refusal | Failure
    try:
        answer = _run_job(parent)
    except (Exception, SystemExit) as error:
        # The log's disk may be what is full.
        with suppress(OSError):
            traceback.print_exc()
        answer = _answer_for(error)
    # The parent may kill this process as soon as it has the answer.
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    parent.send(answer)
    # An engine's orderly shutdown can hang. The parent ends whatever is left.
    os._exit(0)


def _prewarm(name: str) -> None:
    # The job meets the same error, and reports it.
    with suppress(Exception):
        if not _torch_failure():
            import_module("quantcheck._runner.tasks")
            resolve_name(ENGINES[name].engine_class)
            for module in ENGINES[name].prewarm_modules:
                import_module(module)


def _run_job(parent: ParentPipe) -> Reply:
    start = parent.receive()
    assert isinstance(start, Start)
    with open(start.log, "ab") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    job = Job.model_validate_json(start.job_json)
    if failure := _torch_failure():
        raise QuantcheckError(f"torch is installed but does not start ({failure}).")

    def send_progress(stage: str, done: float | None = None, extra_seconds: float = 0) -> None:
        parent.send(Progress(stage, done, extra_seconds))

    if job.task == "explore":
        _serve(job, parent, send_progress)
    from quantcheck._runner.tasks import perform

    return Reply(perform(job, send_progress).model_dump_json())


def _serve(job: Job, parent: ParentPipe, send_progress: Callable[..., None]) -> NoReturn:
    """Keep the model loaded, and answer one request after another."""
    from quantcheck._repair import UnrepairableError
    from quantcheck._runner.explore.messages import parse_request
    from quantcheck._runner.explore.worker import ExploreWorker

    worker = ExploreWorker(job, send_progress)
    parent.send(Reply())
    while True:
        request = parent.receive()
        assert isinstance(request, Request)
        try:
            if (result := worker.handle(parse_request(request.body_json))) is not None:
                parent.send(Reply(result.model_dump_json()))
        except QuantcheckError as error:
            parent.send(Refusal(str(error)))
        except (UnmeasurableError, UnrepairableError) as error:
            parent.send(Refusal(f"It can't be done: {error}."))


def _answer_for(error: BaseException) -> Refusal | Failure:
    if isinstance(error, QuantcheckError):
        return Refusal(str(error))
    if isinstance(error, UnmeasurableError):
        return Failure(str(error), is_unmeasurable=True)
    return Failure(root_error(error), is_bug=is_own_bug(root_cause(error)))


@cache
def _torch_failure() -> str | None:
    """Why torch can't be imported. It is tried once, since a second try gives another error."""
    try:
        import_module("torch")
    except Exception as error:  # It reads settings and loads libraries, which raise what they like.
        return describe(error)
    return None


if __name__ == "__main__":
    main(*sys.argv[1:])
