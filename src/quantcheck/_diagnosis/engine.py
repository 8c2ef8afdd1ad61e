"""Findings about the engine that ran the model."""

import re

from quantcheck._diagnosis.case import Draft
from quantcheck._engines.discovery import TESTED_VLLM
from quantcheck._schema.measurements import Crash, EngineInfo
from quantcheck._schema.report import Model


def engine_notices(info: EngineInfo, *, fell_back: bool) -> list[Draft]:
    notices = list(info.notices)
    release = tuple(map(int, re.findall(r"\d+", info.version)[:2]))
    if info.name == "vllm" and not TESTED_VLLM[0] <= release <= TESTED_VLLM[1]:
        known = " to ".join(".".join(map(str, it)) for it in TESTED_VLLM)
        notices.append(f"quantcheck was written for vLLM {known}, and this is {info.version}.")
    drafts = [Draft("engine-notice", "info", notice, "") for notice in notices]
    if info.emulated:
        message = (
            f"This processor has no kernel for {' or '.join(info.emulated)}, so plain torch stood "
            "in behind vLLM's real loader."
        )
        drafts.append(
            Draft("emulated-kernel", "info", message, "Run on a GPU to test its kernels.")
        )
    if fell_back:
        message = (
            "vLLM is not installed, so transformers ran: vLLM's loader and kernels are untested."
        )
        fix = "Install vLLM, or pass --engine transformers to accept this."
        drafts.append(Draft("vllm-untested", "warn", message, fix))
    return drafts


def placement_notices(reference: Model | None) -> list[Draft]:
    if reference is not None and reference.streamed:
        message = (
            "The reference does not fit in memory, so transformers read its layers from disk. It "
            "gave no answers: the prompts' own text is scored, where KL reads higher, and QUANT's "
            "answers are judged alone."
        )
        fix = "For its answers too, run `quantcheck record` on a larger machine."
        return [Draft("reference-placed", "info", message, fix)]
    if reference is not None and "--cpu-offload-gb" in reference.flags:
        message = "Part of the reference was kept in main memory, with vLLM's --cpu-offload-gb."
        return [Draft("reference-placed", "info", message, "")]
    return []


def crash_finding(crash: Crash, engine: str) -> Draft:
    name = "vLLM" if engine == "vllm" else engine
    return Draft(
        "engine-crash",
        "fail",
        f"{name} crashed while {crash.stage}: {crash.error}",
        f"Check that the quantization config describes the stored tensors. The log is {crash.log}",
        blame="unknown",
        evidence=crash.model_dump(exclude={"kind"}),
    )


def compiled_crash_finding(crash: Crash) -> Draft:
    draft = crash_finding(crash, "vllm")
    draft.message = f"With compilation on, {draft.message}"
    draft.fix = f"Serve with --enforce-eager, under which it ran. The log is {crash.log}"
    draft.blame = "engine"
    return draft


def skip_reason(crash: Crash, model: str) -> str:
    """For an engine that ended through no fault of the checkpoint."""
    what = {
        "out-of-memory": "ran out of memory",
        "no-kernel": "has no kernel or emulation on this hardware",
        "hang": "hung",
    }[crash.kind]
    return f"{model} {what} while {crash.stage} ({crash.error}). The log is {crash.log}"
