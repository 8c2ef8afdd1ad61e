"""Notes on the engine that ran, and on where the reference was placed."""

from quantcheck._schema.measurements import EngineInfo
from quantcheck._schema.problems import Problem
from quantcheck._schema.report import Model

FELL_BACK = Problem(
    "vllm-untested",
    "vLLM is not installed, so transformers ran: vLLM's loader and kernels are untested.",
    "Install vLLM, or pass --engine transformers to accept this.",
    severity="warn",
)


def engine_notices(info: EngineInfo) -> list[Problem]:
    problems = [Problem("engine-notice", notice, "", severity="info") for notice in info.notices]
    if info.emulated:
        message = (
            f"This processor has no kernel for {' or '.join(info.emulated)}, so an emulated "
            "kernel ran behind vLLM's real loader."
        )
        fix = "Run on a GPU to test its kernels."
        problems.append(Problem("emulated-kernel", message, fix, severity="info"))
    return problems


def placement_notices(reference: Model | None) -> list[Problem]:
    if reference is not None and reference.engine and reference.streamed:
        message = (
            "The reference does not fit in memory, so transformers read its layers from disk. It "
            "gave no answers: the prompts' own text is scored, where KL reads higher, and QUANT's "
            "answers are judged alone."
        )
        fix = "For its answers too, run `quantcheck record` on a larger machine."
        return [Problem("reference-placed", message, fix, severity="info")]
    if reference is not None and reference.engine and "--cpu-offload-gb" in reference.flags:
        message = "Part of the reference was kept in main memory, with vLLM's --cpu-offload-gb."
        return [Problem("reference-placed", message, "", severity="info")]
    return []
