"""What the emulated kernels build on, where vLLM has moved or renamed it between releases."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from vllm.model_executor.kernels import linear


def _exported(*names: str) -> Any:
    return next(getattr(linear, name) for name in names if hasattr(linear, name))


# Until 0.34, every platform's operators were in one module.
cpu_ops: Any = import_module("vllm._cpu_ops" if find_spec("vllm._cpu_ops") else "vllm._custom_ops")
# These have their first names from 0.36.
Fp8Kernel = _exported("Fp8LinearKernel", "FP8ScaledMMLinearKernel")
BlockFp8Kernel = _exported("Fp8BlockLinearKernel", "Fp8BlockScaledMMLinearKernel")
