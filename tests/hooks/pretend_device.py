"""Tensors that keep their values on the CPU, and behave as if they were on another device."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("mps")
_INDEXING = ("__getitem__", "__setitem__")


def is_there(tensor):
    return getattr(tensor, "_is_there", False)


def put_there(tensor):
    tensor._is_there = True
    return tensor


class PretendDevice(TorchFunctionMode):
    """It raises where torch would: on mixed devices, and on reading a device's tensor as NumPy."""

    def __torch_function__(self, func, _, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        there = bool(args) and isinstance(args[0], Tensor) and is_there(args[0])
        if name == "__get__" and there and func.__self__.__name__ in ("device", "is_cpu"):
            return DEVICE if func.__self__.__name__ == "device" else False
        if name in ("numpy", "__array__") and there:
            raise TypeError("can't convert a device's tensor to NumPy")
        if name in ("to", "cpu", "type_as"):
            return self._moved(func, args, kwargs)
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        any_there = any(map(is_there, given))
        if name in _INDEXING:
            # Indices may come from the CPU, and values that are set are copied over if sliced.
            by_tensor = [
                leaf for leaf in tree_leaves(args[1]) if isinstance(leaf, Tensor) and leaf.ndim
            ]
            given = [
                args[0],
                *filter(is_there, by_tensor),
                *(given[-1:] if args[2:] and by_tensor and isinstance(args[2], Tensor) else []),
            ]
            any_there = any(map(is_there, given))
        if (
            name != "copy_"
            and any_there
            and any(leaf.ndim and not is_there(leaf) for leaf in given)
        ):
            raise RuntimeError(f"{name}: expected all tensors to be on the same device")
        if kwargs.get("device") is not None:
            any_there, kwargs["device"] = torch.device(kwargs["device"]) == DEVICE, "cpu"
        result = func(*args, **kwargs)
        return tree_map_only(Tensor, put_there, result) if any_there and name != "copy_" else result

    @staticmethod
    def _moved(func, args, kwargs):
        tensor, rest = args[0], [*args[1:], *kwargs.values()]
        goes_there = is_there(tensor) and func.__name__ != "cpu"
        for leaf in rest:
            if isinstance(leaf, Tensor | str | torch.device):
                goes_there = (
                    is_there(leaf) if isinstance(leaf, Tensor) else torch.device(leaf) == DEVICE
                )
        args, kwargs = tree_map_only((str, torch.device), lambda _: "cpu", (args, kwargs))
        result = func(*args, **kwargs)
        if result is tensor and goes_there != is_there(tensor):
            result = tensor.clone()
        return put_there(result) if goes_there else result
