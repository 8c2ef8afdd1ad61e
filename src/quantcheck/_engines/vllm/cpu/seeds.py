"""Seeded sampling in a chunked prefill, which kills vLLM's V1 model runner on a CPU."""

from contextlib import suppress
from typing import Any
from unittest.mock import patch


def allow_chunked_prefill() -> None:
    """Keep the runner from rewinding a request's generator, which only a CUDA generator can do."""
    with suppress(ImportError, AttributeError):
        from vllm.v1.worker.gpu_model_runner import GPUModelRunner

        after_sampling = GPUModelRunner._bookkeeping_sync

        def without_generators(runner: Any, *args: Any, **keywords: Any) -> Any:
            with patch.object(runner.input_batch, "generators", {}):
                return after_sampling(runner, *args, **keywords)

        GPUModelRunner._bookkeeping_sync = without_generators
