"""One vLLM plugin with every imitation of a GPU. Each acts only on a config that asks for it."""

from functools import cache

from zoo import layer_states, noise, weight_only


@cache
def register():
    for imitation in (layer_states, noise, weight_only):
        imitation.register()
