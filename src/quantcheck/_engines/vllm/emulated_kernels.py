"""Which of a loaded model's kernels are stand-ins. Only a CPU imports those."""

from torch import nn

from quantcheck._schema.measurements import EXACT_SUMS

_BY_CLASS = {
    "TorchIntegerKernel": "integer weights",
    "TorchNvFp4Kernel": "NVFP4",
    "TorchMxFp4Kernel": "MXFP4",
    "TorchFp8Kernel": "per-tensor FP8",
    "TorchBlockFp8Kernel": "block FP8",
    "TorchExperts": "quantized experts",
    "CompressedTensorsEmbeddingWNA16Int": "a packed embedding",
}


def register() -> None:
    from quantcheck._engines.vllm.cpu.experts import register_missing_experts
    from quantcheck._engines.vllm.cpu.fp8 import register_fp8_kernel
    from quantcheck._engines.vllm.cpu.int8_sums import register_exact_sums
    from quantcheck._engines.vllm.cpu.linear import register_missing_kernels

    register_missing_kernels()
    register_fp8_kernel()
    register_missing_experts()
    register_exact_sums()


def in_use(model: nn.Module, classes: set[str]) -> list[str]:
    """`classes` names the model's quantization methods, and what they hold."""
    found = [said for name, said in _BY_CLASS.items() if name in classes]
    if "CPUInt8ScaledMMLinearKernel" in classes:
        from quantcheck._engines.vllm.cpu.int8_sums import saturates

        if saturates():
            found.append(EXACT_SUMS)
    turns = (
        it
        for module in model.modules()
        if type(module).__name__ == "HadamardTransform"
        for it in vars(module)["transforms"].values()
    )
    return found + ["Hadamard rotations"] * any(it.scheme.type == "hadamard" for it in turns)
