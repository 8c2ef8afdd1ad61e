"""What an engine can do. Rules and commands ask this, and never for an engine's name."""

from dataclasses import dataclass
from typing import Literal

# Modules can be hooked only in eager mode.
Mode = Literal["eager", "compiled", "speculative"]


@dataclass(frozen=True, slots=True)
class Capabilities:
    # The engine's name in messages.
    title: str = ""
    modes: tuple[Mode, ...] = ("eager",)
    # Users deploy with this engine, and lint's rules predict its loader.
    is_serving_engine: bool = False
    # Someone else started the engine, and it is reached over HTTP, so no module can be hooked.
    is_remote: bool = False
    # Every flag of `vllm serve` is honoured, and not only those that any engine understands.
    takes_vllm_flags: bool = False
    # Chats are rendered by vLLM's renderer, and not by the Jinja template alone.
    uses_vllm_renderer: bool = False
    # The engine takes --gpu-memory-utilization of each rank's GPU, and puts no weight in main
    # memory without --cpu-offload-gb. Other engines spread the weights over all the memory.
    reserves_gpu_memory: bool = False
    # An MoE's `routed_scaling_factor` is in the router's weights, and not in the experts' outputs.
    router_applies_scaling_factor: bool = False
