"""What the checks ask of an engine."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._engines.registry import ENGINES, fallback_engine
from quantcheck._errors import QuantcheckError, describe
from quantcheck._options.flags import EngineFlags
from quantcheck._prompts.processor import ProcessedPrompt
from quantcheck._schema.measurements import EngineInfo
from quantcheck._schema.tasks import Sampling

TOP_LOGPROBS = 5


@dataclass(frozen=True, slots=True)
class Launch:
    """What an engine is started with."""

    checkpoint: Checkpoint
    flags: EngineFlags
    # The longest sequence, and how many tokens the KV cache should hold at once.
    context: int
    cache_tokens: int
    # With compilation and CUDA graphs, as a server runs. No module can be hooked then.
    compiled: bool = False
    # For a rerun: the flags of the run that it is to explain.
    failed_flags: EngineFlags | None = None
    # The most images that a prompt has.
    max_images: int = 0
    # Some images' `pixel_values` come from another model's processor.
    has_reference_pixels: bool = False
    # With the speculative decoding that the flags ask for, and no hooks.
    speculates: bool = False
    # The tokenizer's, for an engine that loads no tokenizer of its own.
    eos_token_id: int | None = None
    # It takes the share of a GPU's memory that its own default gives.
    takes_default_memory: bool = False


@dataclass(frozen=True, slots=True)
class Request:
    token_ids: list[int]
    max_tokens: int = 1
    # None is greedy.
    sampling: Sampling | None = None
    ignore_eos: bool = False
    # It is given the generated tokens after each one, and says whether that is the last.
    ends_after: Callable[[list[int]], bool] | None = None
    # With images, `token_ids` starts with this prompt's, and the engine expands the placeholders.
    images: ProcessedPrompt | None = None
    # The vision tower must run, even if the encoder cache has its output for these pixels.
    skips_encoder_cache: bool = False


@dataclass(slots=True)
class Completion:
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    stopped: bool = False
    # The prompt as the model got it, where it has images.
    expanded_ids: list[int] = field(default_factory=list)
    # How many of the engine's steps generated tokens for this request.
    steps: int = 0
    # The engine's own top logprobs for the first token.
    first_top_logprobs: dict[int, float] = field(default_factory=dict)


class Engine(ABC):
    """One loaded model. A subclass is imported only in the child process: see `registry`."""

    @abstractmethod
    def __init__(self, launch: Launch) -> None:
        """Load the model."""

    @classmethod
    def require_valid_flags(cls, flags: EngineFlags) -> None:
        """Raise QuantcheckError for flags that the engine would refuse, before a model loads."""
        return

    @abstractmethod
    def info(self) -> EngineInfo:
        """What was loaded, and how."""

    @abstractmethod
    def run(self, requests: list[Request], on_step: Callable[[float], None]) -> list[Completion]:
        """Complete the requests. `on_step` gets the fraction that is done.

        Hooks know each request by its index in this list.
        """

    @abstractmethod
    def call(self, call: Callable[..., Any], arguments: dict[str, Any]) -> list[Any]:
        """Make an RPC to each worker. Raises UnmeasurableError if one can't reply."""


def load_engine_class(name: str, *, disk_offload: bool = False) -> type[Engine]:
    """Import a registered engine. Raises QuantcheckError if an optional engine is broken."""
    engine, fallback = ENGINES[name], fallback_engine()
    path = engine.disk_offload_class if disk_offload else engine.engine_class
    assert path is not None
    try:
        engine_class: type[Engine] = pkgutil.resolve_name(path)
    except Exception as error:
        if engine is fallback:
            raise
        raise QuantcheckError(
            f"{engine.capabilities.title} is installed but does not start ({describe(error)}). "
            f"Repair it, or pass --engine {fallback.name}."
        ) from error
    return engine_class
