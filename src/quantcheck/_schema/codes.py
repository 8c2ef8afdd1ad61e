"""The finding codes and check names of lint and of the judge. Each check declares its own.

Released names never change, and the manual lists them all.
"""

from typing import Literal, NamedTuple

Blame = Literal["weights", "engine", "config", "dtype", "kv-cache", "flags", "unknown"]


class Code(NamedTuple):
    kind: Literal["defect", "symptom", "note"]
    # Whose fault a defect is, unless its rule knows better. One that only warns has no blame.
    blame: Blame | None = None
    # What a symptom shows in: free answers, the scores of the reference's text, or a budget.
    shows_in: Literal["answers", "scores", "budget"] | None = None
    # What a run calls the fault that lint gives this code.
    seen_as: tuple[str, ...] = ()
    # The wider code that is given beside it, and whose waiver covers it.
    part_of: str | None = None
    # The codes that earlier releases gave such a fault. Their waivers cover it.
    formerly: tuple[str, ...] = ()
    # How `repair` goes about it.
    repair: str | None = None


GENERAL_CODES = {
    "engine-crash": Code("defect", "unknown"),
    "damaged-file": Code("defect", repair="damaged-files"),
    "kv-cache-corrupts": Code("defect", "kv-cache", repair="cache"),
    "flag-corrupts": Code("defect", "flags", repair="dtype"),
    "config-rejected": Code("defect", "config", repair="refused"),
    "scheme-mismatch": Code("defect", "config", repair="ignore-list"),
    "fused-mismatch": Code("defect", "weights", repair="ignore-list"),
    "mixed-experts": Code("defect", "weights", repair="ignore-list"),
    "module-list": Code("defect", "config", repair="ignore-list"),
    "quantized-router": Code("defect", "weights", repair="ignore-list"),
    "missing-tensor": Code("defect", "weights", repair="weights"),
    "unexpected-tensor": Code("defect", "weights", repair="unexpected-tensors"),
    "wrong-tensor": Code("defect", "weights", repair="weights"),
    "index-mismatch": Code("defect", "weights", repair="index"),
    "kernel-shape": Code("defect", "engine", repair="keep-16-bit"),
    "tensor-parallel": Code("defect", "flags"),
    "bad-scale": Code("defect", "weights", repair="weights"),
    "bad-zero-points": Code("defect", "weights", repair="weights"),
    "bad-weights": Code("defect", "weights", repair="weights"),
    "unequal-global-scales": Code("defect", "weights", repair="keep-16-bit"),
    "cache-scales": Code("defect", "weights", seen_as=("kv-cache-corrupts",), repair="cache"),
    "stop-token-lost": Code("defect", "config", seen_as=("never-stops",), repair="stop-tokens"),
    "tokens-past-embedding": Code("defect", "config", repair="prompt-files"),
    "tokenizer-truncates": Code("defect", "config", repair="truncation"),
    "tensor-drift": Code("defect", "weights", formerly=("layer-diverges",), repair="weights"),
    "draft-head-lost": Code(
        "defect", "weights", seen_as=("engine-crash",), part_of="missing-tensor", repair="mtp-head"
    ),
    "dtype-narrowed": Code("note", seen_as=("fp16-overflow", "fp16-headroom"), repair="dtype"),
    "defaults-drift": Code("note", repair="defaults"),
    "tower-quantized": Code("note"),
    "vllm-untested": Code("note"),
    "emulated-kernel": Code("note"),
    "engine-notice": Code("note"),
    "not-checked": Code("note"),
    "recorded": Code("note"),
    "reference-placed": Code("note"),
}

LINT_CHECKS = ("lint-tensors", "lint-format", "lint-values", "lint-reference")
# A report lists these as skipped where its flags ask for what quantcheck can't run.
FLAG_CHECKS = ("lora", "load-format")
