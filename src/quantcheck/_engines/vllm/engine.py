"""The driver's side of vLLM."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import vllm
from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.llm_engine import LLMEngine

from quantcheck._checkpoint.dtypes import serving_dtype
from quantcheck._checkpoint.files import text_config
from quantcheck._checkpoint.model_settings import FUNCTION_SETTINGS
from quantcheck._engines.discovery import untested_vllm_notices
from quantcheck._engines.interface import (
    TOP_LOGPROBS,
    Completion,
    Engine,
    Launch,
    Request,
)
from quantcheck._engines.loaded import device_name, plain_settings
from quantcheck._engines.vllm.cpu.kv_cache import cache_dtype_to_emulate
from quantcheck._engines.vllm.flags import engine_settings
from quantcheck._engines.vllm.images import ImageFeed
from quantcheck._engines.vllm.parsers import usable_parsers
from quantcheck._errors import EngineError
from quantcheck._hooks import rpc
from quantcheck._options.flags import EngineFlags
from quantcheck._schema.measurements import EngineInfo

_EXTENSION = "quantcheck._engines.vllm.extension.WorkerExtension"
# Each of these would hide positions from the hooks, or change what logprobs mean.
_REQUIRED: dict[str, Any] = {
    "enable_prefix_caching": False,
    "async_scheduling": False,
    "logprobs_mode": "raw_logprobs",
    "worker_extension_cls": _EXTENSION,
    # Never a pickle.
    "load_format": "safetensors",
    # The config of those weights, and not that of Mistral's own export beside them.
    "config_format": "hf",
}
_NO_SPECULATION = dict.fromkeys(("speculative_config", "spec_method", "spec_model", "spec_tokens"))
# For a first try. It is below vLLM's default, to leave room for blocks of logits.
_GPU_MEMORY_UTILIZATION = 0.85
_MAX_NUM_SEQS = 63
# The defaults here that run less of the engine than vLLM's own.
_SHORTCUTS = {"limit_mm_per_prompt", "max_num_seqs"}


class VllmEngine(Engine):
    def __init__(self, launch: Launch) -> None:
        given, dropped = engine_settings(launch.flags)
        self._notices = []
        if dropped:
            self._notices.append(f"Dropped flags that only a server uses: {', '.join(dropped)}.")
        required = _REQUIRED | ({} if launch.speculates else _NO_SPECULATION)
        if overridden := [
            name for name, value in _REQUIRED.items() if given.get(name, value) != value
        ]:
            names = ", ".join("--" + name.replace("_", "-") for name in overridden)
            self._notices.append(f"Set aside while measuring: {names}.")
        settings = _defaults(launch) | given | required | {"enforce_eager": not launch.compiled}
        emulated_cache = cache_dtype_to_emulate(launch.checkpoint, settings)
        if emulated_cache:
            half = serving_dtype(launch.checkpoint, launch.flags.dtype) == "float16"
            settings["kv_cache_dtype"] = "float16" if half else "bfloat16"
        self.core = LLMEngine.from_engine_args(EngineArgs(**settings))
        self._batches = itertools.count()
        # A recording stores the model's settings, and a flag may have put a secret among them.
        overrides = launch.flags.extra_object("--hf-overrides")
        self._private = {*overrides, *text_config(overrides)} - {*FUNCTION_SETTINGS}
        self._images = ImageFeed(self.core, launch)
        prepared = self.core.collective_rpc("quantcheck_prepare", args=(emulated_cache,))
        self._implementation, self._cache_dtype, _ = prepared[0]
        self._quantized_modules = sum(count for *_, count in prepared)

    @classmethod
    def require_valid_flags(cls, flags: EngineFlags) -> None:
        engine_settings(flags)
        usable_parsers(flags)

    def info(self) -> EngineInfo:
        config = self.core.vllm_config
        settings = plain_settings(config.model_config.hf_text_config)
        # A compressed-tensors config may hold only rotations or sparsity.
        has_targets = getattr(config.quant_config, "target_scheme_map", True)
        return EngineInfo(
            name="vllm",
            version=vllm.__version__,
            device=device_name(current_platform.device_type),
            dtype=str(config.model_config.dtype).removeprefix("torch."),
            implementation=self._implementation,
            quantization=config.model_config.quantization,
            quantized_modules=self._quantized_modules if has_targets else None,
            kv_cache_dtype=self._cache_dtype,
            notices=[*self._notices, *untested_vllm_notices(vllm.__version__)],
            draft_tokens=getattr(config.speculative_config, "num_speculative_tokens", 0),
            settings={key: value for key, value in settings.items() if key not in self._private},
        )

    def run(self, requests: list[Request], on_step: Callable[[float], None]) -> list[Completion]:
        batch = next(self._batches)
        for index, request in enumerate(requests):
            # Workers read the index back out of the request's id.
            name = f"{index}x{batch}"
            with self._images.prompt(request, name) as prompt:
                self.core.add_request(name, prompt, _sampling(request))
        completions = [Completion() for _ in requests]
        done = [0.0] * len(requests)
        while self.core.has_unfinished_requests():
            for output in self.core.step():
                index = int(output.request_id.partition("x")[0])
                completion = completions[index]
                _extend(completion, output.outputs[0])
                if requests[index].images and output.prompt_token_ids:
                    completion.expanded_ids = list(output.prompt_token_ids)
                fraction = len(completion.token_ids) / requests[index].max_tokens
                ends_after = requests[index].ends_after
                if not output.finished and ends_after and ends_after(completion.token_ids):
                    self.core.abort_request([output.request_id])
                    fraction = 1.0
                done[index] = 1.0 if output.finished else fraction
            on_step(sum(done) / len(done))
        return completions

    def call(self, call: Callable[..., Any], arguments: dict[str, Any]) -> list[Any]:
        replies = self.core.collective_rpc(
            "quantcheck_call", args=(rpc.qualified_name(call), rpc.pack(arguments))
        )
        return [rpc.unpack_reply(call, reply) for reply in replies]


def _defaults(launch: Launch) -> dict[str, Any]:
    """The EngineArgs that quantcheck sets unless a flag does."""
    defaults: dict[str, Any] = {
        "model": str(launch.checkpoint.folder),
        "max_model_len": launch.context,
        "max_num_seqs": _MAX_NUM_SEQS,
        "disable_log_stats": True,
        "seed": 0,
    }
    if launch.checkpoint.text_config is not launch.checkpoint.config:
        # A vision or audio tower that no prompt runs needs no memory set aside.
        defaults["limit_mm_per_prompt"] = {"image": launch.max_images, "video": 0, "audio": 0}
    if launch.has_reference_pixels:
        # Or the model would normalize the pixels as its own processor's files say.
        defaults["mm_device_do_normalize"] = False
    if current_platform.is_cpu():
        # The KV cache is sized here, so profiling on the largest image would only cost minutes.
        defaults["skip_mm_profiling"] = True
        # Left to itself, the CPU build takes nearly all of main memory for its KV cache.
        tokens = max(launch.flags.max_model_len or launch.context, launch.cache_tokens) + 512
        size_factor = 2 if launch.flags.dtype in ("float", "float32") else 1
        needed = size_factor * tokens * launch.checkpoint.kv_bytes_per_token
        defaults["kv_cache_memory_bytes"] = max(needed, 2**27)
    elif not launch.takes_default_memory:
        defaults["gpu_memory_utilization"] = _GPU_MEMORY_UTILIZATION
    # Without a flag, a server gets vLLM's default. Ours would leave out what the flag ran.
    for name in _SHORTCUTS & engine_settings(launch.failed_flags or EngineFlags())[0].keys():
        defaults.pop(name, None)
    return defaults


def _sampling(request: Request) -> SamplingParams:
    return SamplingParams(
        max_tokens=request.max_tokens,
        **(request.sampling.model_dump() if request.sampling else {"temperature": 0.0}),
        ignore_eos=request.ignore_eos,
        logprobs=TOP_LOGPROBS if request.max_tokens == 1 else 0,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
    )


def _extend(completion: Completion, delta: Any) -> None:
    if delta.finish_reason in ("error", "abort"):
        raise EngineError(f"vLLM ended a request with finish reason {delta.finish_reason!r}")
    for token, choices in zip(delta.token_ids, delta.logprobs or (), strict=True):
        if not completion.token_ids:
            completion.first_top_logprobs = {
                int(id_): choice.logprob for id_, choice in choices.items()
            }
        completion.token_ids.append(token)
        completion.logprobs.append(choices[token].logprob if token in choices else math.nan)
    completion.steps += bool(delta.token_ids)
    completion.stopped = delta.finish_reason == "stop"
