"""The process of an engine that stays loaded: `python -m quantcheck._live.child JOB.json`."""

import sys
from pathlib import Path

from pydantic import TypeAdapter

from quantcheck._engines.process import EventPipe
from quantcheck._errors import QuantcheckError, UnmeasurableError
from quantcheck._live.messages import Message
from quantcheck._measure.child import main
from quantcheck._measure.job import Job
from quantcheck._mending import UnmendableError


def _serve(job: Job, _: Path, events: EventPipe) -> None:
    from quantcheck._live.desk import Desk

    desk, messages = Desk(job, events.send), TypeAdapter[Message](Message)
    events.send(reply="")
    while True:
        try:
            reply = desk.answer(messages.validate_json(events.requests.get()))
            if reply is not None:
                events.send(reply=reply.model_dump_json())
        except QuantcheckError as error:
            events.send(declined=str(error))
        except (UnmeasurableError, UnmendableError) as error:
            events.send(declined=f"It can't be done: {error}.")


if __name__ == "__main__":
    main(Path(sys.argv[1]), _serve)
