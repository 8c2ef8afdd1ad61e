"""The flags and variables of `vllm serve` that quantcheck does more with than hand to vLLM."""

import re

SPECULATION = ("--speculative-config", "--spec-method", "--spec-model", "--spec-tokens")
DATA_PARALLEL = ("--data-parallel-size", "--data-parallel-size-local")
HUB_ACCESS = ("--download-dir", "--hf-token")
REVISIONS = ("--revision", "--tokenizer-revision", "--code-revision")
# These change the config that the model is built from.
CONFIG = ("--hf-overrides", "--hf-config-path")
GENERATION = ("--generation-config", "--override-generation-config")
# These decide how a conversation becomes tokens, which quantcheck does itself.
CHAT = (
    *("--tokenizer-mode", "--chat-template", "--chat-template-content-format"),
    "--default-chat-template-kwargs",
)
TOKENIZER = ("--tokenizer", "--tokenizer-revision")
# These name the parsers that read an answer, which quantcheck runs itself.
PARSERS = ("--tool-call-parser", "--reasoning-parser")
PARSING = (
    *PARSERS,
    *("--enable-auto-tool-choice", "--tool-parser-plugin", "--reasoning-parser-plugin"),
)
# What holds in any engine, since it is applied before one starts or to what it writes.
ENGINE_INDEPENDENT = (*HUB_ACCESS, *REVISIONS, *TOKENIZER, *CHAT, *PARSING)
# What these connect to belongs to a deployment, and a KV connector hides positions as prefix
# caching does. Data-parallel ranks run as one group, which needs none of their other flags.
_DEPLOYMENT = re.compile(
    r"--((kv|ec|weight)-(transfer|events)-config|kv-offloading-.*|data-parallel-(?!size$).*"
    r"|otlp-traces-endpoint|collect-detailed-traces)"
)
# The variables that say where an engine runs and what it may reach, and change no number.
_PLACEMENT = re.compile(
    r"(CUDA|HIP|ROCR)_(VISIBLE_DEVICES|DEVICE_ORDER|HOME)|(NCCL|GLOO|OMP|HF|RAY)_\w+"
    r"|HUGGING_FACE_HUB_TOKEN|PYTORCH_\w*ALLOC_CONF|LD_(PRELOAD|LIBRARY_PATH)"
    r"|VLLM_(HOST_IP|WORKER_MULTIPROC_METHOD|CACHE_ROOT|LOGGING_LEVEL|ALLOW_LONG_MAX_MODEL_LEN"
    r"|CPU_(KVCACHE_SPACE|OMP_THREADS_BIND))"
)


def is_lora(flag: str) -> bool:
    return "lora" in flag


def is_deployment(flag: str) -> bool:
    """Whether a flag connects vLLM to other parts of a deployment."""
    return _DEPLOYMENT.fullmatch(flag) is not None


def is_placement(variable: str) -> bool:
    """Whether an environment variable only says where an engine runs or what it may reach."""
    return _PLACEMENT.fullmatch(variable) is not None
