"""A run that asked for quantization, and got none. Its KL of 0 would pass any budget."""

from quantcheck._checks.case import Case
from quantcheck._schema.problems import Problem


def nothing_quantized(case: Case) -> list[Problem]:
    """Report a run in which the engine loaded no module as quantized.

    A checkpoint may mean to quantize its KV cache alone. A flag never does.
    """
    info = case.measured.engine
    # What is stored quantized may be a part that these flags leave out, such as a tower.
    if info.quantized_modules != 0 or case.inventory.schemes:
        return []
    loaded = "vLLM loaded every module in 16 bits, so no quantization was tested."
    if case.flags.quantization or (info.quantization and case.inventory.scheme is None):
        method = case.flags.quantization or info.quantization
        message = f"--quantization {method} applies to no module of this model: {loaded}"
        fix = "Choose a method that suits the model. Some quantize only an MoE's experts."
        return [Problem("nothing-quantized", message, fix, blame="flags")]
    if not info.quantization or case.inventory.has_fp8_cache:
        return []
    message = f"The config declares {info.quantization} quantization, and {loaded}"
    fix = "Correct the recipe's targets and ignore list, and quantize again."
    return [Problem("nothing-quantized", message, fix)]
