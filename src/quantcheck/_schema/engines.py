"""What an engine can do. Rules and commands ask this, and never for an engine's name."""

from dataclasses import dataclass
from typing import Literal

# Modules can be hooked only in eager mode.
Mode = Literal["eager", "compiled", "speculative"]


@dataclass(frozen=True, slots=True)
class Capabilities:
    # Its name in messages.
    title: str = ""
    modes: tuple[Mode, ...] = ("eager",)
    # Users deploy with it, and lint's rules predict its loader.
    is_serving_engine: bool = False
