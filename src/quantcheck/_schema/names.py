"""Every finding code and check name. Released names never change; docs/findings.md lists them."""

CODES = (
    "layer-diverges",
    "non-finite",
    "fp16-overflow",
    "fp16-headroom",
    "repetition",
    "entropy-collapse",
    "word-salad",
    "empty-output",
    "never-stops",
    "decode-diverges",
    "kl-over-budget",
    "engine-crash",
    "damaged-file",
    "kv-cache-corrupts",
    "flag-corrupts",
    "config-drift",
    "prompt-drift",
    "loss-sources",
    "basis-changed",
    "emulated-kernel",
    "vllm-untested",
    "engine-notice",
)

CHECKS = (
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
