"""The report's `quantization`: how many parameters are stored in each scheme."""

from collections import Counter, defaultdict

from quantcheck._checkpoint.experts import expert_part
from quantcheck._checkpoint.formats.layouts import stored_codes
from quantcheck._checkpoint.headers import WIDE_FLOATS, TensorInfo
from quantcheck._checkpoint.naming import CACHE_SCALE
from quantcheck._checkpoint.schemes import UNKNOWN, Scheme
from quantcheck._lint.records import Inventory
from quantcheck._schema.report import Quantization


def parameters_by_scheme(inventory: Inventory) -> list[Quantization]:
    """Count weights and biases, and no scales or zero points. The largest count comes first."""
    modules: dict[tuple[str, str], dict[str, TensorInfo]] = defaultdict(dict)
    for name, tensor in inventory.tensors.items():
        if part := expert_part(name):
            modules[part.module, part.fused_name][part.leaf] = tensor
        elif not CACHE_SCALE.search(name):
            module, _, leaf = name.rpartition(".")
            modules[module, module][leaf] = tensor
    counts: Counter[str] = Counter()
    for (_, owner), tensors in modules.items():
        scheme, codes = inventory.schemes.get(owner), stored_codes(tensors)
        if scheme and codes:
            counts[str(scheme)] += _code_count(codes[1], scheme)
            tensors = {leaf: tensor for leaf, tensor in tensors.items() if leaf == "bias"}
        counts[str(Scheme())] += sum(
            tensor.elements for tensor in tensors.values() if tensor.dtype in WIDE_FLOATS
        )
    return [
        Quantization(scheme=scheme, parameters=count)
        for scheme, count in counts.most_common()
        if count
    ]


def _code_count(codes: TensorInfo, scheme: Scheme) -> int:
    """The weights in a tensor of codes. Nothing says how an unknown scheme packs them."""
    if scheme == UNKNOWN or codes.dtype not in ("I32", "U8"):
        return codes.elements
    return codes.elements * codes.bits // scheme.weights.bits
