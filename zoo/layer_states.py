"""A vLLM plugin that runs Qwen3-MoE's modules as classes that need a GPU run theirs.

A config chooses by its `layer_state`, and any other runs as ever.

- `hyper-connections`, as DeepSeek-V4 and GLM-5 Next: four residual streams, whose mixing each layer
  leaves to the next. The first layers route by a table of token ids.
- `attention-residuals`, as Kimi K3: a prefix sum, and an uninitialised buffer of earlier blocks.
  `compute_logits` applies the final norm.
- `split-layers`, as MiniMax-M3: two methods are called in place of `forward`, and a small batch's
  expert outputs are passed on unfinished.
- `side-channel`, as none: layers pass state through an attribute, which no hook can see.
"""

from dataclasses import dataclass

import torch
from torch import nn

from zoo import plugins

_STREAMS, _HASHED_LAYERS, _BLOCK = 4, 2, 2


def register():
    plugins.after_loading("layer_state", _rewire)


def _rewire(whole, state):
    for index, layer in enumerate(whole.model.layers):
        layer.index = index
    _STATES[state](whole)


def _give(module, **methods):
    module.__class__ = type(type(module).__name__, (type(module),), methods)


def _attend(layer, positions, hidden):
    return layer.self_attn(positions=positions, hidden_states=layer.input_layernorm(hidden))


def _embedded(model, input_ids, inputs_embeds):
    return model.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds


def _hyper_connections(whole):
    def mixing(streams):
        """Return what a sublayer reads, where its output goes [T, 4, 1], and a mix [T, 4, 4]."""
        some = nn.functional.normalize(streams.float(), dim=-1)[..., : _STREAMS + 2] * 8
        read = (some[..., :1].softmax(1) * streams).sum(1).to(streams.dtype)
        return (
            read,
            2 * some[..., 1:2].sigmoid(),
            (some[..., 2:] + 3 * torch.eye(_STREAMS)).softmax(2),
        )

    def mixed(update, streams, post, comb):
        return (post * update[:, None] + comb @ streams.float()).to(streams.dtype)

    def layer_forward(self, x, positions, input_ids, post, comb, streams):
        streams = (
            x[:, None].repeat(1, _STREAMS, 1) if post is None else mixed(x, streams, post, comb)
        )
        read, post, comb = mixing(streams)
        streams = mixed(_attend(self, positions, read), streams, post, comb)
        read, post, comb = mixing(streams)
        return self.mlp(self.post_attention_layernorm(read), input_ids), streams, post, comb

    def block_forward(self, hidden, input_ids=None):
        if input_ids is None:
            raise ValueError("hash routing requires input_ids")
        self.gate.input_ids = input_ids
        return self.experts(hidden_states=hidden, router_logits=hidden)

    def forward(self, input_ids, positions, _=None, inputs_embeds=None):
        x, streams, post, comb = _embedded(self, input_ids, inputs_embeds), None, None, None
        for layer in self.layers:
            x, streams, post, comb = layer(x, positions, input_ids, post, comb, streams)
        return self.norm(mixed(x, streams, post, comb).mean(1))

    for layer in whole.model.layers:
        _give(layer, forward=layer_forward)
        _give(layer.mlp, forward=block_forward)
        if layer.index < _HASHED_LAYERS:
            _route_by_table(layer.mlp, whole.config)
    _give(whole.model, forward=forward)


def _route_by_table(block, config):
    generator, gate = torch.Generator().manual_seed(0), block.gate
    order = torch.rand(config.vocab_size, config.num_experts, generator=generator).argsort(1)
    gate.register_buffer("tid2eid", order[:, : config.num_experts_per_tok].int(), False)

    def choose(_, logits, *__, **___):
        chosen = gate.tid2eid[gate.input_ids.long()]
        return logits.float().gather(1, chosen.long()).softmax(1), chosen

    block.experts.router._compute_routing = choose


def _attention_residuals(whole):
    def attended(prefix, blocks):
        sources = torch.cat([blocks, prefix[:, None]], 1).float()
        weights = (nn.functional.normalize(sources, dim=-1)[..., :1] * 8).softmax(1)
        return (weights * sources).sum(1).to(prefix.dtype)

    def layer_forward(self, positions, hidden_states, residual, prefix_sum):
        prefix = prefix_sum if hidden_states is None else prefix_sum + hidden_states
        block, step = divmod(self.index, _BLOCK)
        update = _attend(self, positions, attended(prefix, residual[:, : block + bool(step)]))
        if not step:
            residual[:, block] = prefix
        prefix = prefix + update if step else update
        read = self.post_attention_layernorm(attended(prefix, residual[:, : block + 1]))
        return self.mlp(read), prefix, residual

    def forward(self, input_ids, positions, _=None, inputs_embeds=None):
        hidden, prefix = None, _embedded(self, input_ids, inputs_embeds)
        # The worst that uninitialised memory may hold.
        blocks = prefix.new_full(
            (len(prefix), len(self.layers) // _BLOCK, prefix.shape[1]), torch.nan
        )
        for layer in self.layers:
            hidden, prefix, blocks = layer(
                positions=positions, hidden_states=hidden, residual=blocks, prefix_sum=prefix
            )
        return attended(prefix + hidden, blocks)

    def compute_logits(self, hidden):
        return self.logits_processor(self.lm_head, self.model.norm(hidden))

    for layer in whole.model.layers:
        _give(layer, forward=layer_forward)
    _give(whole.model, forward=forward)
    _give(whole, compute_logits=compute_logits)


@dataclass
class _Unfinished:
    routed: torch.Tensor


def _split_layers(whole):
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

    usual = FusedMoEConfig.should_defer_moe_finalize

    def finished(hidden):
        return hidden.routed if isinstance(hidden, _Unfinished) else hidden

    def input_norm(self, hidden, residual):
        if residual is None:
            return self.input_layernorm(hidden), hidden
        return self.input_layernorm(finished(hidden), residual)

    def after_input_norm(self, positions, hidden, residual):
        hidden = self.self_attn(positions=positions, hidden_states=hidden)
        hidden, residual = self.post_attention_layernorm(hidden, residual)
        # A CPU's kernel never defers, so this does unless it has been told not to.
        defers = len(hidden) < 64 and FusedMoEConfig.should_defer_moe_finalize is usual
        return _Unfinished(self.mlp(hidden)) if defers else self.mlp(hidden), residual

    def forward(self, input_ids, positions, _=None, inputs_embeds=None):
        hidden, residual = _embedded(self, input_ids, inputs_embeds), None
        for layer in self.layers:
            hidden, residual = layer.forward_input_norm(hidden, residual)
            hidden, residual = layer.forward_after_input_norm(positions, hidden, residual)
        return self.norm(finished(hidden), residual)[0]

    for layer in whole.model.layers:
        _give(layer, forward_input_norm=input_norm, forward_after_input_norm=after_input_norm)
    _give(whole.model, forward=forward)


def _side_channel(whole):
    carried = []

    def layer_forward(self, positions, hidden, residual):
        earlier = carried.pop() if self.index else 0
        hidden, residual = plain(self, positions, hidden + earlier, residual)
        carried[:] = [hidden.clone()]
        return hidden, residual

    plain = type(whole.model.layers[0]).forward
    for layer in whole.model.layers:
        _give(layer, forward=layer_forward)


_STATES = {
    "hyper-connections": _hyper_connections,
    "attention-residuals": _attention_residuals,
    "split-layers": _split_layers,
    "side-channel": _side_channel,
}
