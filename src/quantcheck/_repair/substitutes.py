"""The modules of this worker that compute with other weights for now."""

from collections import defaultdict
from contextlib import ExitStack

from quantcheck._hooks.adapter import ModelAdapter
from quantcheck._hooks.replies import Tensors
from quantcheck._hooks.structure import ModelStructure, MoEBlock


class Substitutes:
    """Each goes by a key. What another pipeline stage holds is passed over."""

    def __init__(self, host: ModelAdapter) -> None:
        self._host, self._held = host, defaultdict[str, ExitStack](ExitStack)

    def projections(self, key: str, structure: ModelStructure, tensors: Tensors) -> None:
        """`tensors` are named as `weight/SITE` and `bias/SITE`."""
        for it in structure.projections.values():
            weights, biases = (
                [tensors[name] for site in it.sites if (name := f"{leaf}/{site}") in tensors]
                for leaf in ("weight", "bias")
            )
            if len(weights) == len(it.sites):
                self._held[key].enter_context(self._host.substitute(it.module, weights, biases))

    def experts(self, key: str, mixture: MoEBlock | None, tensors: Tensors) -> None:
        """`tensors` are named as `weight/EXPERT/ROLE`."""
        experts: dict[int, Tensors] = defaultdict(dict)
        for name, tensor in tensors.items():
            leaf, expert, role = name.split("/")
            experts[int(expert)][f"{leaf}/{role}"] = tensor
        if mixture is not None:
            in_order = [experts[it] for it in sorted(experts)]
            self._held[key].enter_context(self._host.substitute_experts(mixture.module, in_order))

    def put_back(self, key: str) -> None:
        self._held.pop(key, ExitStack()).close()
