"""Sigmoid routing with no groups of experts, which vLLM's CPU router refuses on the first token."""

from functools import partialmethod
from typing import Any

from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter


def allow_sigmoid_routing() -> None:
    CPURouter._compute_routing = partialmethod(_as_one_group, CPURouter._compute_routing)


def _as_one_group(router: Any, route: Any, *args: Any, **keywords: Any) -> Any:
    """Its grouped path has the sigmoid, and with one group makes the same choices."""
    is_plain = not router.use_grouped_topk and router.custom_routing_function is None
    if is_plain and router.scoring_func == "sigmoid":
        router.use_grouped_topk, router.num_expert_group, router.topk_group = True, 1, 1
    return route(router, *args, **keywords)
