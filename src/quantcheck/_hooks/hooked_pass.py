"""One batch of sequences going through the model, with each row traced to its token."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar
from unittest.mock import patch

import torch
from torch import Tensor, nn

from quantcheck._errors import UnmeasurableError, why_unmeasured
from quantcheck._hooks.adapter import ModelAdapter

# The current step's tokens, and its rows with padding. Disk offload has many steps under way.
_STEP: ContextVar[tuple[Tensor, int]] = ContextVar("step")
_Value = TypeVar("_Value")


class HookedPass:
    """One pass of a batch, with hooks. Its tokens are numbered through the sequences, end to end.

    The engine may split, reorder and batch the sequences as it likes. During each of its steps,
    `tokens` holds the number of each row's token.
    """

    def __init__(self, adapter: ModelAdapter, lengths: list[int]) -> None:
        self.adapter = adapter
        self.size = sum(lengths)
        self.hidden: Tensor | None = None
        # By name: the tensors that hooks leave for the driver to take.
        self.results: dict[str, Tensor] = {}
        # By the name of a group of hooks: its first error, after which it is not called again.
        self.problems: dict[str, str] = {}
        self._lengths = torch.tensor(lengths)
        self._starts = self._lengths.cumsum(0) - self._lengths
        self._seen = torch.zeros(self.size, dtype=torch.long)
        self._undo = ExitStack()

    @property
    def tokens(self) -> Tensor:
        return _STEP.get()[0]

    def follow_steps(self) -> None:
        """Trace each step's rows to their tokens, and capture the last hidden states."""
        # Wrapped, not hooked: vLLM's compile decorator calls forward directly, past any hook.
        self._undo.enter_context(wrapping(self.adapter.forward_module, "forward", self._step))

    def keep(self, context: Any) -> None:
        """Hold a context open until the pass ends."""
        self._undo.enter_context(context)

    def at_end(self, action: Callable[[], None]) -> None:
        """Call `action` when the pass ends, where it may wait for the device."""
        self._undo.callback(action)

    def store(self, name: str, rows: Tensor, into: dict[str, Tensor] | None = None) -> None:
        """Copy this step's rows, by token, to a CPU tensor of `into` or `results`."""
        tensors = self.results if into is None else into
        if name not in tensors:
            tensors[name] = torch.zeros(self.size, rows.shape[1], dtype=rows.dtype)
        tensors[name][self.tokens] = rows.cpu()

    def before(self, name: str, module: nn.Module, action: Callable[[list[Any]], None]) -> None:
        """Call `action` with the module's arguments. An error goes to `problems[name]`."""

        def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            self._guarded(name, lambda: action([*args, *kwargs.values()]))

        self.keep(module.register_forward_pre_hook(hook, with_kwargs=True))

    def after(self, name: str, module: nn.Module, action: Callable[[list[Any]], None]) -> None:
        """Call `action` with the module's results. An error goes to `problems[name]`."""

        def hook(_: nn.Module, __: Any, output: Any) -> None:
            self._guarded(name, lambda: action(as_list(output)))

        self.keep(module.register_forward_hook(hook))

    def guarded(self, name: str, action: Callable[[_Value], None]) -> Callable[[_Value], None]:
        """Wrap `action` to catch its errors, for a hook that the adapter attaches."""
        return lambda value: self._guarded(name, lambda: action(value))

    def guarded_change(
        self, name: str, change: Callable[..., Tensor]
    ) -> Callable[..., Tensor | None]:
        """Wrap `change` likewise. After an error, it returns None."""

        def guarded(*args: Any) -> Tensor | None:
            found: list[Tensor] = []
            self._guarded(name, lambda: found.append(change(*args)))
            return found[0] if found else None

        return guarded

    def per_token(self, values: list[Any], width: int | None = None) -> list[Tensor]:
        """Return the values that have a row of floats for each token, as views [T, width]."""
        tokens, padded = _STEP.get()
        return [
            value.reshape(-1, value.shape[-1])[: len(tokens)]
            for value in values
            if isinstance(value, Tensor)
            and value.is_floating_point()
            and value.ndim in (2, 3)
            and width in (None, value.shape[-1])
            and value.numel() == padded * value.shape[-1]
        ]

    def by_token(self, value: Tensor) -> Tensor | None:
        """Return a view [T, ...] of a tensor whose first axis, or first two, are the tokens."""
        tokens, padded = _STEP.get()
        if value.ndim > 2 and value.shape[0] * value.shape[1] == padded:
            value = value.flatten(0, 1)
        return value[: len(tokens)] if value.ndim > 1 and len(value) == padded else None

    def sample(self, rows: Tensor, count: int) -> Tensor:
        """Take evenly spaced rows, so that the whole pass gives about `count`."""
        return rows[:: max(1, self.size // count)]

    def close(self) -> None:
        self._undo.close()

    def require_every_token_once(self) -> None:
        if problem := self.problems.get("steps"):
            raise UnmeasurableError(problem)
        if wrong := int((self._seen != 1).sum()):
            raise UnmeasurableError(f"{wrong} of {self.size} positions were not captured once")

    def _step(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._guarded("steps", lambda: self._locate(kwargs))
        output = forward(*args, **kwargs)
        if self.adapter.is_last:
            self._guarded("steps", lambda: self._keep_hidden(output))
        return output

    def _locate(self, kwargs: dict[str, Any]) -> None:
        step = self.adapter.step_tokens(kwargs)
        if (step.positions >= self._lengths[step.requests]).any():
            raise UnmeasurableError("the engine ran a position past the end of its sequence")
        _STEP.set((self._starts[step.requests] + step.positions, step.padded))
        self._seen.index_add_(0, self.tokens, torch.ones_like(self.tokens))

    def _keep_hidden(self, output: Any) -> None:
        hidden = self.adapter.hidden(output)[: len(self.tokens)]
        if self.hidden is None:
            self.hidden = torch.zeros(self.size, hidden.shape[1], dtype=hidden.dtype)
        self.hidden[self.tokens] = hidden.cpu()

    def _guarded(self, name: str, action: Callable[[], None]) -> None:
        """Run a hook and note its error, which must not pass for the model crashing the engine."""
        if name in self.problems or "steps" in self.problems:
            return
        try:
            action()
        except Exception as error:
            self.problems[name] = why_unmeasured(error)


def as_list(output: Any) -> list[Any]:
    """Return a module's results, whether it gave one or several."""
    return list(output) if isinstance(output, tuple | list) else [output]


def wrapping(owner: Any, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[Any]:
    """Route one object's method through `wrapper(original, ...)` for a while."""
    return patch.object(owner, name, partial(wrapper, getattr(owner, name)))
