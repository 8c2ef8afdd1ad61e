"""How vLLM fuses a layer's projections, and shards them between tensor-parallel ranks."""

_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
}
FUSED_INTO = {shard: fused for fused, shards in _FUSED.items() for shard in shards}
SHARD_ORDER = {shard: index for shards in _FUSED.values() for index, shard in enumerate(shards)}
SHARD_ORDER["down_proj"] = 2

SPLIT_BY_INPUTS = frozenset({"o_proj", "down_proj", "out_proj"})
SPLIT_BY_OUTPUTS = frozenset({*_FUSED, "q_b_proj", "kv_b_proj"}) - {"fused_qkv_a_proj"}
# Every model class builds these under the quantization config. Others are its own choice.
ALWAYS_CONFIGURED = SPLIT_BY_INPUTS | SPLIT_BY_OUTPUTS | {"fused_qkv_a_proj"}
ROUTERS = frozenset({"gate", "router", "shared_expert_gate"})


def fused_name(module: str) -> str:
    """The module that vLLM fuses a projection into, or its own name if it is not fused."""
    parent, dot, last = module.rpartition(".")
    return parent + dot + FUSED_INTO.get(last, last)
