"""Every finding code and check name. Released names never change; the manual lists them."""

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
    # How `repair` goes about it.
    mend: str | None = None


CODES = {
    "layer-diverges": Code("defect", "unknown", mend="weights"),
    "non-finite": Code("defect", "unknown", mend="weights"),
    "fp16-overflow": Code("defect", "dtype", mend="dtype"),
    "decode-diverges": Code("defect", "engine"),
    "prefix-cache-diverges": Code("defect", "engine"),
    "later-turn-diverges": Code("defect", "engine"),
    "load-diverges": Code("defect", "engine"),
    "long-prompt-diverges": Code("defect", "engine"),
    "answers-diverge": Code("defect", "engine"),
    "engine-crash": Code("defect", "unknown"),
    "nothing-quantized": Code("defect", "config"),
    "damaged-file": Code("defect", mend="damaged-files"),
    "kv-cache-corrupts": Code("defect", "kv-cache", mend="cache"),
    "flag-corrupts": Code("defect", "flags", mend="dtype"),
    "config-drift": Code("defect", "config", mend="function"),
    "prompt-drift": Code("defect", "config", mend="prompt-files"),
    "config-rejected": Code("defect", "config", mend="refused"),
    "scheme-mismatch": Code("defect", "config", mend="listing"),
    "fused-mismatch": Code("defect", "weights", mend="listing"),
    "mixed-experts": Code("defect", "weights", mend="listing"),
    "module-list": Code("defect", "config", mend="listing"),
    "quantized-router": Code("defect", "weights", mend="listing"),
    "missing-tensor": Code("defect", "weights", mend="weights"),
    "unexpected-tensor": Code("defect", "weights", mend="strays"),
    "wrong-tensor": Code("defect", "weights", mend="weights"),
    "index-mismatch": Code("defect", "weights", mend="index"),
    "kernel-shape": Code("defect", "engine", mend="widen"),
    "tensor-parallel": Code("defect", "flags"),
    "bad-scale": Code("defect", "weights", mend="weights"),
    "bad-zero-points": Code("defect", "weights", mend="weights"),
    "bad-weights": Code("defect", "weights", mend="weights"),
    "unequal-global-scales": Code("defect", "weights", mend="widen"),
    "cache-scales": Code("defect", "weights", seen_as=("kv-cache-corrupts",), mend="cache"),
    "stop-token-lost": Code("defect", "config", seen_as=("never-stops",), mend="stop-tokens"),
    "tokens-past-embedding": Code("defect", "config", mend="prompt-files"),
    "tokenizer-truncates": Code("defect", "config", mend="truncation"),
    "tensor-drift": Code("defect", "weights", mend="weights"),
    "draft-head-lost": Code(
        "defect", "weights", seen_as=("engine-crash",), part_of="missing-tensor", mend="draft-head"
    ),
    "drafts-rejected": Code("defect", "unknown"),
    "repetition": Code("symptom", shows_in="answers"),
    "word-salad": Code("symptom", shows_in="answers"),
    "empty-output": Code("symptom", shows_in="answers"),
    "never-stops": Code("symptom", shows_in="answers", mend="stop-tokens"),
    "stops-early": Code("symptom", shows_in="answers"),
    "unclosed-thinking": Code("symptom", shows_in="answers"),
    "broken-tool-calls": Code("symptom", shows_in="answers"),
    "entropy-collapse": Code("symptom", shows_in="scores"),
    "kl-over-budget": Code("symptom", shows_in="budget"),
    "kl-p99-over-budget": Code("symptom", shows_in="budget"),
    "top1-under-budget": Code("symptom", shows_in="budget"),
    "perplexity-over-budget": Code("symptom", shows_in="budget"),
    "kl-regression": Code("symptom", shows_in="budget"),
    "dtype-narrowed": Code("note", seen_as=("fp16-overflow", "fp16-headroom"), mend="dtype"),
    "fp16-headroom": Code("note", mend="dtype"),
    "defaults-drift": Code("note", mend="defaults"),
    "tower-quantized": Code("note"),
    "vllm-untested": Code("note"),
    "loss-sources": Code("note"),
    "basis-changed": Code("note"),
    "emulated-kernel": Code("note"),
    "kernel-loss": Code("note"),
    "engine-notice": Code("note"),
    "not-checked": Code("note"),
    "recorded": Code("note"),
    "reference-placed": Code("note"),
}

ENGINE_CHECKS = (
    "self-check",
    "logits",
    "range",
    "layers",
    "probes",
    "experts",
    "decode",
    "compiled",
    "generation",
)
LINT_CHECKS = ("lint-tensors", "lint-format", "lint-values", "lint-reference")
CHECKS = (*ENGINE_CHECKS, *LINT_CHECKS, "coverage")
SERVING_CHECKS = ("prefix-cache", "later-turn", "load", "decode", "long-prompt")
# A report lists these only if its prompts have pictures, its flags ask for that thing, or it is
# of a server.
OCCASIONAL_CHECKS = (
    "images",
    "speculation",
    "lora",
    "load-format",
    "prompt",
    "answers",
    *(it for it in SERVING_CHECKS if it not in CHECKS),
)
