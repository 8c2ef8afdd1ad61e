"""A vLLM model's own `compute_logits`, taken apart at `lm_head`.

Before `lm_head` it may apply the final norm, and after it a scale, a soft cap or a mask.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.logits_processor import LogitsProcessor

from quantcheck._errors import UnmeasurableError
from quantcheck._hooks.hooked_pass import wrapping

# Too many for a kernel that is specialised for decoding, which may go around the processor.
_TRIED_ROWS = 67


class _ReachedError(Exception):
    """Ends `compute_logits` at `lm_head`. It carries the method there, and its arguments."""


class Head:
    def __init__(self, model: Any, hidden_size: int, dtype: torch.dtype, device: torch.device):
        self._model = model
        self._processors = [one for one in model.modules() if isinstance(one, LogitsProcessor)]
        # A row such as the model's forward returns.
        self._row = torch.zeros(1, hidden_size, dtype=dtype, device=device)

    def inputs(self, output: Tensor) -> Tensor:
        """Return what `lm_head` reads [T, H], given what the model's forward returned."""
        self._row = torch.zeros_like(output[:1])
        reached = self._call and self._reach(output)
        return reached[1].reshape(len(output), -1) if reached else output

    def logits(self, hidden: Tensor) -> Tensor:
        """Compute the logits [T, V] from `lm_head`'s inputs."""

        def project(method: Callable[..., Any], given: Tensor, *rest: Any, **named: Any) -> Any:
            return method(hidden.reshape(given.shape), *rest, **named)

        # A model with no logits processor takes these as they are.
        is_same_shape = hidden.shape[1:] == self._row.shape[1:]
        return _require(
            self._through(hidden if is_same_shape else self._rows(len(hidden)), project)
        )

    def lm_head(self, hidden: Tensor, *, with_bias: bool) -> Tensor:
        method, _, lm_head, bias = self._require_call()[:4]
        return _require(method(hidden, lm_head, bias if with_bias else None))

    def after_lm_head(self, raw: Tensor) -> Tensor:
        self._require_call()

        def project(_: Any, given: Tensor, *__: Any, **___: Any) -> Tensor:
            return raw.clone().reshape(*given.shape[:-1], -1)

        return _require(self._through(self._rows(len(raw)), project))

    @cached_property
    def _call(self) -> tuple[Any, ...] | None:
        return self._reach(self._rows(_TRIED_ROWS))

    def _require_call(self) -> tuple[Any, ...]:
        if self._call is None:
            raise UnmeasurableError("the model's logits don't come from its lm_head")
        return self._call

    def _rows(self, count: int) -> Tensor:
        return self._row.repeat_interleave(count, 0)

    def _reach(self, output: Tensor) -> tuple[Any, ...] | None:
        """Return the method that applies `lm_head` and its arguments, without calling it."""

        def stop(*call: Any, **_: Any) -> None:
            raise _ReachedError(*call)

        try:
            self._through(output, stop)
        except _ReachedError as reached:
            return reached.args
        return None

    def _through(self, output: Tensor, project: Callable[..., Any]) -> Tensor | None:
        """Call `compute_logits`, with `project` wrapped around `lm_head`."""
        with ExitStack() as wrappers:
            for processor in self._processors:
                wrappers.enter_context(wrapping(processor, "_get_logits", project))
            return self._model.compute_logits(output)


def _require(logits: Tensor | None) -> Tensor:
    if logits is None:
        raise UnmeasurableError("this platform gives logits to one rank only")
    return logits
