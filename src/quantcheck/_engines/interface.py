"""What the passes ask of an engine."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._options.flags import EngineFlags
from quantcheck._prompts.processor import ProcessedPrompt
from quantcheck._schema.measurements import EngineInfo

TOP_LOG_PROBABILITIES = 5


@dataclass(frozen=True, slots=True)
class Launch:
    checkpoint: Checkpoint
    flags: EngineFlags
    # The longest sequence, and how many tokens the cache should hold at once.
    context: int
    cache_tokens: int
    # With compilation and CUDA graphs, as a server runs. No module can be hooked then.
    compiled: bool = False
    # For a rerun: the flags of the run that it is to explain.
    failed_flags: EngineFlags | None = None
    # The most that a prompt has.
    images: int = 0
    # Some come from another model's processor.
    has_other_pixels: bool = False
    # With the speculation that the flags ask for, and no hooks.
    speculates: bool = False


@dataclass(frozen=True, slots=True)
class Request:
    token_ids: list[int]
    max_tokens: int = 1
    # None is greedy.
    seed: int | None = None
    ignore_stop: bool = False
    # With these, `token_ids` starts with theirs, and the engine fills the pictures in.
    images: ProcessedPrompt | None = None
    # The tower must run, though the engine may have its answer to these pixels at hand.
    afresh: bool = False


@dataclass(slots=True)
class Completion:
    token_ids: list[int] = field(default_factory=list)
    log_probabilities: list[float] = field(default_factory=list)
    stopped: bool = False
    # The prompt as the model got it, where it has pictures.
    filled_ids: list[int] = field(default_factory=list)
    # How many of the engine's steps gave it tokens.
    steps: int = 0
    # The engine's own word on the likeliest first tokens.
    first_choices: dict[int, float] = field(default_factory=dict)


class Engine(Protocol):
    def info(self) -> EngineInfo:
        """What was loaded, and how."""

    def run(self, requests: list[Request], on_step: Callable[[float], None]) -> list[Completion]:
        """Complete the requests. `on_step` gets the share that is done.

        Instruments know each request by its index in this list.
        """

    def call(self, call: Callable[..., Any], arguments: dict[str, Any]) -> list[Any]:
        """Call each worker's Instrument. Raises UnmeasurableError if one can't answer."""
