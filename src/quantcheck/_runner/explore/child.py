"""The process of an engine that stays loaded."""

import sys
from pathlib import Path

from pydantic import TypeAdapter

from quantcheck._errors import QuantcheckError, UnmeasurableError
from quantcheck._repair import UnrepairableError
from quantcheck._runner.child import main
from quantcheck._runner.explore.messages import Message
from quantcheck._runner.job import Job
from quantcheck._runner.process import EventPipe


def _serve(job: Job, _: Path, events: EventPipe) -> None:
    from quantcheck._runner.explore.worker import ExploreWorker

    worker, messages = ExploreWorker(job, events.send), TypeAdapter[Message](Message)
    events.send(reply="")
    while True:
        try:
            reply = worker.answer(messages.validate_json(events.requests.get()))
            if reply is not None:
                events.send(reply=reply.model_dump_json())
        except QuantcheckError as error:
            events.send(declined=str(error))
        except (UnmeasurableError, UnrepairableError) as error:
            events.send(declined=f"It can't be done: {error}.")


if __name__ == "__main__":
    main(Path(sys.argv[1]), _serve)
