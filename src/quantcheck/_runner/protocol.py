"""The messages between quantcheck and an engine's child process, one line of JSON each.

The parent sends `Start`, and then any number of `Request`s if the job's task is "explore". The
child sends `Progress` while it works, and answers each with a `Reply`, a `Refusal` or a `Failure`.
A `Request` that only gives the child a head start has no answer.

Records travel as their own JSON, in a string, so that each is validated as its own type.
"""

import json
from dataclasses import asdict, dataclass
from typing import get_args


@dataclass(frozen=True, slots=True)
class Start:
    """Load a job's model, and run its task."""

    job_json: str
    # The path of the file that the child's output goes to from now on.
    log: str


@dataclass(frozen=True, slots=True)
class Request:
    """One of `explore.messages`, for a model that stays loaded."""

    body_json: str


@dataclass(frozen=True, slots=True)
class Progress:
    stage: str
    # The fraction of the stage that is done, if it is known.
    done: float | None = None
    # How much longer than usual the child may now be silent before it counts as hung.
    extra_seconds: float = 0


@dataclass(frozen=True, slots=True)
class Reply:
    # Empty if the request has no result.
    body_json: str = ""


@dataclass(frozen=True, slots=True)
class Refusal:
    """Bad input. After a `Start` the child exits, and after a `Request` it goes on."""

    reason: str


@dataclass(frozen=True, slots=True)
class Failure:
    """The error that ends the child."""

    error: str
    # quantcheck's own code raised it, and not the engine's.
    is_bug: bool = False
    # The model runs, but can't be measured.
    is_unmeasurable: bool = False


Message = Start | Request | Progress | Reply | Refusal | Failure
_TYPES: dict[str, type[Message]] = {kind.__name__: kind for kind in get_args(Message)}
# What the interpreter prints before the child has taken over its output lacks this key.
_KEY = "quantcheck"


def encode(message: Message) -> bytes:
    return json.dumps({_KEY: type(message).__name__, **asdict(message)}).encode() + b"\n"


def decode(line: bytes) -> Message | None:
    """None for a line that is not a message. Raises ValueError for one that is cut short."""
    if not line.startswith(f'{{"{_KEY}"'.encode()):
        return None
    fields = json.loads(line)
    return _TYPES[fields.pop(_KEY)](**fields)
