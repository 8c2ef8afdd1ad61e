"""A vLLM plugin that makes Qwen3-MoE, on two ranks, behave as models with fused GPU kernels do.

Its experts leave their all-reduce to the next norm, and no flag says so. Its norms' weights are
used, and the norms are never called. Its `o_proj` is given inputs that are quantized already, and
no hook sees its last `qkv_proj` run.
"""

import torch


def register():
    from vllm.distributed import get_tp_group
    from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
    from vllm.model_executor.layers.linear import RowParallelLinear
    from vllm.model_executor.models import qwen3_moe

    block, project = qwen3_moe.Qwen3MoeSparseMoeBlock.forward, RowParallelLinear.forward

    def add_and_norm(norm, update, residual):
        summed = update if residual is None else update + residual
        normed = torch.nn.functional.rms_norm(summed.float(), summed.shape[-1:], eps=1e-6)
        return normed.to(summed.dtype) * norm.weight, summed.clone()

    def partial_sum(self, hidden):
        whole, group = block(self, hidden), get_tp_group()
        return whole * (torch.arange(whole.shape[-1]) % group.world_size == group.rank_in_group)

    def layer(self, positions, hidden_states, residual):
        if residual is not None:
            hidden_states = get_tp_group().all_reduce(hidden_states.clone())
        hidden, residual = add_and_norm(self.input_layernorm, hidden_states, residual)
        hidden = self.self_attn(positions=positions, hidden_states=hidden)
        hidden, residual = add_and_norm(self.post_attention_layernorm, hidden, residual)
        update = self.mlp(hidden)
        is_last = self is last[0]
        return get_tp_group().all_reduce(update.clone()) if is_last else update, residual

    def attention(self, positions, hidden_states):
        call = self.qkv_proj.forward if self is last[0].self_attn else self.qkv_proj
        fused = call(hidden_states)[0]
        q, k, v = fused.split([self.q_size, self.kv_size, self.kv_size], dim=-1)
        q, k = (
            norm(heads.unflatten(-1, (-1, self.head_dim))).flatten(-2)
            for norm, heads in ((self.q_norm, q), (self.k_norm, k))
        )
        hidden = self.attn(*self.rotary_emb(positions, q, k), v)
        given = QuantizedActivation(
            hidden * 4, torch.tensor(0.25), hidden.dtype, hidden.shape, None
        )
        return self.o_proj(given)[0]

    def take_quantized(self, given):
        is_quantized = isinstance(given, QuantizedActivation)
        return project(self, given.data * given.scale if is_quantized else given)

    def build(self, *args, **kwargs):
        built(self, *args, **kwargs)
        last[:] = [self]

    last, built = [], qwen3_moe.Qwen3MoeDecoderLayer.__init__
    qwen3_moe.Qwen3MoeDecoderLayer.__init__ = build
    qwen3_moe.Qwen3MoeDecoderLayer.forward = layer
    qwen3_moe.Qwen3MoeAttention.forward = attention
    qwen3_moe.Qwen3MoeSparseMoeBlock.forward = partial_sum
    RowParallelLinear.forward = take_quantized
