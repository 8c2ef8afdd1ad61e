"""The class that vLLM mixes into each worker. Its names are prefixed so that none can collide."""

import traceback
from typing import Any

from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.platforms import current_platform

from quantcheck._engines.upcasting import upcast_slow_matmuls
from quantcheck._engines.vllm import emulated_kernels
from quantcheck._engines.vllm.adapter import VllmAdapter
from quantcheck._engines.vllm.cpu.kv_cache import attention_layers, emulate_cache
from quantcheck._engines.vllm.cpu.seeds import allow_chunked_prefill
from quantcheck._engines.vllm.shards import leave_out_other_exports
from quantcheck._errors import why_unmeasured
from quantcheck._hooks import rpc
from quantcheck._hooks.worker import Worker

# vLLM imports this module in each worker just before it loads the model, and calls nothing in it
# until afterwards, so this is the one moment to offer it kernels.
leave_out_other_exports()
if current_platform.is_cpu():
    emulated_kernels.register()
    upcast_slow_matmuls()
    allow_chunked_prefill()


class WorkerExtension:
    model_runner: Any
    vllm_config: Any

    def quantcheck_prepare(self, emulated_cache: str | None) -> tuple[str, str, int]:
        """Finish setting this worker up.

        Gives what only a worker knows: the model's class, the KV cache's dtype, and how many
        modules are quantized.
        """
        model = self.model_runner.get_model()
        if emulated_cache:
            emulate_cache(model, emulated_cache)
        self._quantcheck_emulated_cache = emulated_cache
        self._quantcheck_worker: Worker | None = None
        stages = self.vllm_config.parallel_config.pipeline_parallel_size
        if current_platform.is_cpu() and stages > 1:
            # In eager mode the CPU worker skips the warm-up that allocates the stages' buffers.
            self.model_runner._dummy_run(8)
        dtypes = {layer.kv_cache_dtype for layer in attention_layers(model)}
        cache = emulated_cache or max(dtypes, default=self.vllm_config.cache_config.cache_dtype)
        return type(model).__name__, str(cache), sum(map(_is_quantized, model.modules()))

    def quantcheck_call(self, name: str, arguments: bytes) -> bytes | str:
        # An exception here would leave the other ranks' replies unread.
        try:
            if self._quantcheck_worker is None:
                adapter = VllmAdapter(self.model_runner, self._quantcheck_emulated_cache)
                self._quantcheck_worker = Worker(adapter)
            return rpc.serve(self._quantcheck_worker, name, arguments)
        except Exception as error:
            traceback.print_exc()
            return why_unmeasured(error)


def _is_quantized(module: Any) -> bool:
    """Whether a module's weights are quantized. An attention layer's method is for its cache."""
    method = getattr(module, "quant_method", None)
    # An online rotation wraps the method that it goes with.
    method = getattr(method, "quant_method", method)
    is_plain = isinstance(method, BaseKVCacheMethod) or "Unquantized" in type(method).__name__
    return method is not None and not is_plain
