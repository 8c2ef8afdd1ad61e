"""Where vLLM keeps an MoE block's experts."""

from typing import Any

from torch import nn


def find_moe_runner(block: nn.Module) -> Any | None:
    """The module within `block` that holds the `router` and the `routed_experts`, if any does."""
    return next((module for module in block.modules() if hasattr(module, "routed_experts")), None)
