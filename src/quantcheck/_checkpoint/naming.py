"""The mapping between sites and the names that a checkpoint gives its modules."""

import re
from collections import Counter, defaultdict
from functools import cached_property

from quantcheck._checkpoint.auxiliary import INDEXED, MTP_HEAD, auxiliary_part, auxiliary_site
from quantcheck._checkpoint.experts import ROLES, ExpertPart, expert_part
from quantcheck._checkpoint.files import Checkpoint
from quantcheck._checkpoint.fusion import FUSED_INTO
from quantcheck._checkpoint.headers import TensorInfo
from quantcheck._schema import sites

CACHE_SCALE = re.compile(r"(^|\.)([qkv]|kv|prob)_(scale|zero_point)$|_cache\.scale$")


class Naming:
    """One checkpoint's modules and tensors, looked up by site."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._by_module: dict[str, dict[str, TensorInfo]] = defaultdict(dict)
        for name, tensor in checkpoint.tensors.items():
            module, _, leaf = name.rpartition(".")
            self._by_module[module][leaf] = tensor
        self._modules = {
            ".".join(parts[:end])
            for parts in (module.split(".") for module in self._by_module)
            for end in range(1, len(parts) + 1)
        }
        self._layers = layers_prefix(checkpoint)
        self._num_layers = checkpoint.size("num_hidden_layers")
        self._outer_modules = self._find_outer_modules(checkpoint)
        # By layer, since engines and files call the block around them by different names.
        self._experts: dict[int | None, dict[str, ExpertPart]] = defaultdict(dict)
        for name in checkpoint.tensors:
            if name.startswith(f"{self._layers}.") and (part := expert_part(name)):
                self._experts[sites.layer_of(name[len(self._layers) + 1 :])][name] = part

    def module(self, site: str) -> str:
        """The site's module, or the nearest one above it that the checkpoint has."""
        site = site.removesuffix(sites.INPUT)
        if site in self._outer_modules:
            return self._outer_modules[site]
        if sites.is_auxiliary(site):
            site = site.partition("[")[0]
            while site not in self._auxiliary_modules and site.count(".") > 1:
                site = sites.parent_of(site)
            return self._auxiliary_modules.get(site) or site.partition(".")[2]
        if name := self._expert_module(site):
            return name
        name = self._in_layer(site)
        while name not in self._modules and name.count(".") > self._layers.count(".") + 1:
            parent, _, last = name.rpartition(".")
            # A block that an engine knows by a shorter or longer name.
            blocks = [
                block
                for block in self._blocks[parent]
                if block.endswith(last) or last.endswith(block)
            ]
            name = f"{parent}.{blocks[0]}" if len(blocks) == 1 else parent
        return name

    def exact(self, site: str) -> str | None:
        """The site's module, if the checkpoint has that very one."""
        if sites.is_auxiliary(site):
            return self._auxiliary_modules.get(site.partition("[")[0])
        name = self._outer_modules.get(site) or self._in_layer(site)
        return self._expert_module(site) or (name if name in self._modules else None)

    def whole(self, site: str) -> str:
        """The site as it is stored: one tensor may hold what an engine runs as several parts."""
        site = site.partition("[")[0]
        parent, _, last = site.rpartition(".")
        numbered = (name for name, role in ROLES.items() if role == last)
        spellings = (
            site,
            *(f"{parent}.{name}" for name in (FUSED_INTO.get(last, last), *numbered)),
        )
        return next(
            (spelling for spelling in spellings if f"{self._layers}.{spelling}" in self._modules),
            site,
        )

    def site(self, module: str) -> str:
        """The site of one of the checkpoint's modules."""
        part = self.part_of(module)
        return auxiliary_site(module, part) if part else module.removeprefix(f"{self._layers}.")

    def part_of(self, name: str) -> str | None:
        """A name's auxiliary part, if any. Layers past the last one are the MTP head's."""
        layer = sites.layer_of(name.removeprefix(f"{self._layers}."))
        return (
            MTP_HEAD
            if layer and self._num_layers and layer >= self._num_layers
            else auxiliary_part(name)
        )

    def experts(self, site: str) -> dict[str, ExpertPart]:
        """The routed experts' tensors in a site's layer, by their names."""
        return self._experts.get(sites.layer_of(site), {})

    def tensors(self, site: str) -> dict[str, TensorInfo]:
        """The tensors stored directly under a site's module, by their last name."""
        return self._by_module.get(self.module(site), {})

    def modules_within(self, site: str) -> dict[str, dict[str, TensorInfo]]:
        """The tensors of each module at or below a site, by module and then by last name."""
        outer = self.module(site)
        return {name: own for name, own in self._by_module.items() if sites.is_within(name, outer)}

    def _in_layer(self, site: str) -> str:
        site = self.whole(site)
        if f"{self._layers}.{site}" not in self._modules:
            site = sites.closest_site(site, self._stored_sites[sites.layer_of(site)]) or site
        return f"{self._layers}.{site}"

    @cached_property
    def _auxiliary_modules(self) -> dict[str, str]:
        """Each auxiliary site's module. Of two with one site, the longer name has the tensors."""
        return {
            self.site(module): module
            for module in sorted(self._modules, key=len)
            if self.part_of(module)
        }

    @cached_property
    def _stored_sites(self) -> dict[int | None, list[str]]:
        found = defaultdict(list)
        for site in (self.site(module) for module in self._by_module if ".experts." not in module):
            found[sites.layer_of(site)].append(site)
        return found

    @cached_property
    def _blocks(self) -> dict[str, set[str]]:
        """The last names of each module's children that have children of their own."""
        found = defaultdict(set)
        for block in {module.rpartition(".")[0] for module in self._modules}:
            parent, _, name = block.rpartition(".")
            found[parent].add(name)
        return found

    def _expert_module(self, site: str) -> str | None:
        """The module of a routed expert's site. Stacked experts have no modules of their own."""
        if not (wanted := sites.expert_of(site)) or not (parts := self.experts(site)):
            return None
        (_, expert, role), first = wanted, next(iter(parts.values()))
        if role is None:
            return (
                first.fused_name
                if None in (expert, first.expert)
                else f"{first.fused_name}.{expert}"
            )
        roles = (role, "gate_up_proj" if role != "down_proj" else role)
        own = (
            part for part in parts.values() if part.expert in (expert, None) and part.role in roles
        )
        return next((part.module for part in own), first.fused_name)

    def _find_outer_modules(self, checkpoint: Checkpoint) -> dict[str, str]:
        """The names of the embedding, the final norm and lm_head, by site."""
        trunk = self._layers.rpartition(".")[0]
        # Loosely, so that an embedding is still found when the config has its size wrong.
        vocabulary = 0.75 * (checkpoint.size("vocab_size") or 1)
        norms: list[str] = []
        embeddings: list[str] = []
        lm_heads: list[str] = []
        for module, own in self._by_module.items():
            if self.part_of(module):
                continue
            is_sibling_of_layers = module.rpartition(".")[0] == trunk
            shapes = [tensor.shape for tensor in own.values()]
            if is_sibling_of_layers and all(len(shape) == 1 for shape in shapes):
                norms.append(module)
            elif not INDEXED.match(module + ".") and any(
                len(shape) == 2 and max(shape) >= vocabulary for shape in shapes
            ):
                (embeddings if is_sibling_of_layers and "head" not in module else lm_heads).append(
                    module
                )
        # An embedding has its own norm in some models, and position embeddings in others.
        norms.sort(
            key=lambda module: ("emb" in (last := module.rpartition(".")[2]), last != "norm")
        )
        embeddings.sort(key=lambda module: "pos" in module or module.endswith("wpe"))
        return {
            sites.EMBEDDING: next(iter(embeddings), "embed_tokens"),
            sites.FINAL_NORM: next(iter(norms), "norm"),
            sites.LM_HEAD: next(iter(lm_heads), "lm_head"),
        }


def layers_prefix(checkpoint: Checkpoint) -> str:
    """The path of the language model's decoder layers, such as "model.layers".

    Of the numbered lists of modules, it is the heaviest that is long enough and not auxiliary.
    """
    weight: Counter[str] = Counter()
    indices = defaultdict(set)
    for name, tensor in checkpoint.tensors.items():
        if match := INDEXED.match(name):
            weight[match[1]] += tensor.bytes
            indices[match[1]].add(match[2])
    num_layers = checkpoint.size("num_hidden_layers") or 0

    def likelihood(prefix: str) -> tuple[bool, bool, int]:
        return auxiliary_part(prefix) is None, len(indices[prefix]) >= num_layers, weight[prefix]

    return max(weight, key=likelihood, default="layers")
