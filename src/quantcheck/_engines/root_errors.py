"""The errors that engines die of: whose fault each is, and what mends it."""

import re
from typing import Literal, NamedTuple


class Cause(NamedTuple):
    kind: Literal["crash", "out-of-memory", "no-kernel", "hang", "machine"]
    pattern: str
    advice: str | None = None
    only_on_cpu: bool = False


HANG = Cause("hang", "", "If it is only slow, raise QUANTCHECK_STALL_SECONDS.")
# The first that matches speaks.
_CAUSES = (
    Cause(
        "machine",
        r"/dev/shm|shm_open|shared memory (segment|file|object)|'/psm_|died: Bus error",
        "Enlarge /dev/shm, as with docker's --shm-size=8g or --ipc=host.",
    ),
    Cause(
        "machine",
        r"No space left on device|Disk quota exceeded|Read-only file system|File too large",
        "Free some disk space, or point TMPDIR and QUANTCHECK_CACHE at a disk that has it.",
    ),
    Cause(
        "out-of-memory",
        r"Mamba cache blocks",
        "Lower --max-num-seqs, or raise --gpu-memory-utilization.",
    ),
    Cause(
        "out-of-memory",
        r"(?i)out of memory|OutOfMemory|MemoryError|can't allocate memory|Cannot allocate memory"
        r"|died: Killed|No available memory for the cache|KV cache is needed|bad_alloc"
        r"|less than desired \w+ memory|_STATUS_ALLOC_FAILED|cudaErrorMemoryAllocation",
        "End what else is using it, use more GPUs, or lower --max-model-len.",
    ),
    # NCCL passes these on, and they are a kernel's doing.
    Cause(
        "crash",
        r"illegal memory access|device-side assert|misaligned address",
        "A kernel read out of bounds. Run `quantcheck lint` with these flags, and try another "
        "kernel or vLLM release.",
    ),
    Cause(
        "machine",
        r"NCCL (error|WARN)|nccl\w+Error|Dist(Backend|Network|Store)Error|EADDRINUSE|gloo/transport"
        r"|Address already in use|Connection (closed|reset) by peer",
        "The ranks can't reach each other. Run with NCCL_DEBUG=INFO, and check the network and "
        "/dev/shm.",
    ),
    Cause(
        "machine",
        r"(?i)ninja\b.{0,20}(failed|stopped|required)|Error building extension|CppCompileError"
        r"|InvalidCxxCompiler|find (a )?C compiler|C\+\+ compiler|\bnvcc\b|CUDA_HOME|Python\.h"
        r"|No such file or directory: '(ninja|gcc|g\+\+|cc)'|Command '.{0,80}(gcc|g\+\+|ninja)\b",
        "A kernel could not be built. Install a C++ compiler, ninja, Python's headers and the CUDA "
        "toolkit, or run `vllm download-kernels`.",
    ),
    Cause(
        "machine",
        r"driver version is insufficient|driver on your system is too old|no NVIDIA driver"
        r"|No CUDA GPUs are available|invalid device ordinal|CUDA unknown error|uncorrectable ECC"
        r"|busy or unavailable|unsupported toolchain|_STATUS_NOT_INITIALIZED|NVMLError"
        r"|larger than the number of available GPUs|Failed to infer device type",
        "Check the GPUs and their driver with nvidia-smi, and CUDA_VISIBLE_DEVICES.",
    ),
    Cause(
        "machine",
        r"undefined symbol|cannot open shared object|died: Illegal instruction|ModuleNotFoundError",
        "Install what is missing, or a build of vLLM that suits this machine.",
    ),
    Cause(
        "machine",
        r"Too many open files|can't start new thread|Resource temporarily unavailable"
        r"|Input/output error|Stale file handle|PermissionError|died: (Terminated|Hangup)",
        "Check this machine's limits (ulimit -a), disks and permissions.",
    ),
    Cause(
        "no-kernel",
        r"is not supported for the current GPU|Minimum capability|Min capability"
        r"|quantization is currently not supported in|Forced \w+ kernel \w+ is not supported"
        r"|No \w+ MoE backend supports|requires .{0,40}(AVX|AMX)|no kernel image is available",
        "Run it on the hardware that it is meant for.",
    ),
    # On a GPU this is the checkpoint's shapes; on a CPU, a format that only GPUs run.
    Cause(
        "no-kernel",
        r"Failed to find a kernel|'_OpNamespace' '_\w*C' object has no attribute"
        r"|from the 'CPU' backend|KeyError: <PlatformEnum.CPU|0 active drivers"
        r"|not compiled with CUDA|does not support ray|MoE backend: NONE"
        r"|is supported only for CUDA",
        "Run it on a GPU.",
        only_on_cpu=True,
    ),
    Cause(
        "crash",
        r"architectures? .* (not supported|failed to be inspected)|recognize this architecture",
        'Set "architectures" and "model_type" in config.json to the reference\'s, or upgrade vLLM.',
    ),
    Cause(
        "crash",
        r"(?i)(image|video|pre|load )[ _]?processor|processor_config|feature[ _]extractor",
        "Copy the processor's files (*processor_config.json) from the reference.",
    ),
    Cause(
        "crash",
        r"(?i)tokenizer|chat.template|jinja",
        "Copy the tokenizer files and the chat template from the reference.",
    ),
    Cause(
        "crash",
        r"(?i)quantiz|scheme|qweight|qzeros|weight_(scale|packed)|no module or parameter named"
        r"|find a kernel|weight_loader|load_\w*(weight|qkv)|size mismatch|must match the size"
        r"|exceeds dimension size|group.size|KeyError: '.*layers",
        "Check that the quantization config describes the stored tensors.",
    ),
    Cause(
        "crash",
        r"(?i)validation ?error|config|rope",
        "Correct the setting that the error names, in config.json or the flags.",
    ),
)


def cause_of(error: str, on_cpu: bool) -> Cause:
    known = (it for it in _CAUSES if on_cpu or not it.only_on_cpu)
    return next((it for it in known if re.search(it.pattern, error)), Cause("crash", ""))
