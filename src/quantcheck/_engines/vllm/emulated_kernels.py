"""Which of a loaded model's kernels are emulated. Only a CPU imports the emulations."""

from torch import nn

from quantcheck._schema.measurements import EXACT_SUMS

_BY_CLASS = {
    "TorchIntegerKernel": "integer weights",
    "TorchNvFp4Kernel": "NVFP4",
    "TorchMxFp4Kernel": "MXFP4",
    "TorchFp8Kernel": "per-tensor FP8",
    "TorchBlockFp8Kernel": "block FP8",
    "TorchExperts": "quantized or expert-parallel experts",
    "CompressedTensorsEmbeddingWNA16Int": "a packed embedding",
}


def register() -> None:
    """Offer vLLM the emulated kernels. Call this before it loads a model."""
    from quantcheck._engines.vllm.cpu.experts import register_missing_experts
    from quantcheck._engines.vllm.cpu.fp8 import register_fp8_kernel
    from quantcheck._engines.vllm.cpu.int8_sums import register_exact_sums
    from quantcheck._engines.vllm.cpu.linear import register_missing_kernels
    from quantcheck._engines.vllm.cpu.routing import allow_sigmoid_routing

    register_missing_kernels()
    register_fp8_kernel()
    register_missing_experts()
    register_exact_sums()
    allow_sigmoid_routing()


def in_use(model: nn.Module, classes: set[str]) -> list[str]:
    """The emulations that a model runs. `classes` names its quant methods and their kernels."""
    found = [label for name, label in _BY_CLASS.items() if name in classes]
    if any(name.startswith("CPUInt8") for name in classes):
        from quantcheck._engines.vllm.cpu.int8_sums import saturates

        if saturates():
            found.append(EXACT_SUMS)
    transforms = (
        transform
        for module in model.modules()
        if type(module).__name__ == "HadamardTransform"
        for transform in vars(module)["transforms"].values()
    )
    if any(transform.scheme.type == "hadamard" for transform in transforms):
        found.append("Hadamard rotations")
    return found
