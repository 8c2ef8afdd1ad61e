"""The errors that engines die of: whose fault each is, and what fixes it.

Only an error that itself names a fault in the checkpoint's files is of the kind `crash`. One that
is not listed is `unexplained`, which never fails a checkpoint.
"""

import re
from typing import NamedTuple

from quantcheck._schema.measurements import CrashKind


class Cause(NamedTuple):
    kind: CrashKind
    pattern: str
    advice: str | None = None
    only_on_cpu: bool = False


HANG = Cause("hang", "", "If it is only slow, raise QUANTCHECK_STALL_SECONDS.")
# The first that matches is the cause.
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
        "machine",
        r"Error in memory profiling",
        "Another process freed GPU memory meanwhile. Run it on GPUs that nothing else uses.",
    ),
    Cause(
        "hang",
        r"RPC call to \w+ timed out|^TimeoutError",
        "If it is only slow, raise VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS.",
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
    # NCCL passes these on, but a kernel causes them.
    Cause(
        "unexplained",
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
        r"undefined symbol|cannot open shared object|died: Illegal instruction|ModuleNotFoundError"
        r"|ImportError|(?i:deep_?gemm|flashinfer).{0,60}(not |un)(available|installed|found)",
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
        r"|No \w+ MoE backend supports|requires .{0,40}(AVX|AMX)|no kernel image is available"
        # A build declares the operators that it lacks with no arguments, or not at all.
        r"|expected at most 0 argument|'_OpNamespace' '\w+' object has no attribute",
        "Run it on the hardware that it is meant for.",
    ),
    # A format that only GPUs run.
    Cause(
        "no-kernel",
        r"Failed to find a kernel|from the 'CPU' backend"
        r"|KeyError: <PlatformEnum.CPU|0 active drivers"
        r"|not compiled with CUDA|does not support ray|MoE backend: NONE"
        r"|is supported only for CUDA",
        "Run it on a GPU.",
        only_on_cpu=True,
    ),
    Cause(
        "crash",
        r"architectures? .* not supported|recognize this architecture",
        'Set "architectures" and "model_type" in config.json to the reference\'s, or upgrade vLLM.',
    ),
    Cause(
        "crash",
        r"(?i)(can't|cannot|failed to) load (the )?((image|video) )?(processor|feature extractor)"
        r"|Unrecognized (image |video )?(process(or|ing class)|feature extractor)|processor_config",
        "Copy the processor's files (*processor_config.json) from the reference.",
    ),
    Cause(
        "crash",
        r"(?i)(can't|cannot|couldn't|failed to) (load|instantiate) .{0,20}tokenizer"
        r"|Tokenizer class \S+ does not exist|^(jinja2\.\S+\.)?(Template\w*|Undefined)Error",
        "Copy the tokenizer files and the chat template from the reference.",
    ),
    Cause(
        "crash",
        r"no module or parameter named|weights were not initialized|Attempted to load weight"
        r"|KeyError: .*(\.\d+\.|\.(weight|bias)|_scale|qweight|qzeros|g_idx)"
        r"|in (\w+\.)?(weight_loader\w*|load_\w*(weight|qkv)\w*) \(|size mismatch for"
        r"|(?i:(not (a )?|must be (a )?)(divisible|multiple) .{0,60}(group|block|thread)[ _])"
        r"|different quantization schemes|some but not all shards|Unable to find matching target"
        r"|Unknown quantization method|Cannot find the config file for"
        r"|Quantization method specified in the model config",
        "Check that the quantization config describes the stored tensors.",
    ),
    Cause(
        "crash",
        r"validation errors? for (Model|Quantization|Transform|Speculative)\w+|StrictDataclass"
        r"|Unknown RoPE scaling type|greater than the derived max_model_len",
        "Correct the setting that the error names, in config.json or the flags.",
    ),
    Cause("no-kernel", r"Failed to find a kernel", "Run it on the hardware that it is meant for."),
)


def cause_of(error: str, on_cpu: bool) -> Cause:
    known = (cause for cause in _CAUSES if on_cpu or not cause.only_on_cpu)
    return next(
        (cause for cause in known if re.search(cause.pattern, error)), Cause("unexplained", "")
    )
