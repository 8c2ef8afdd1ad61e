"""How the driver runs a function in the workers: by qualified name, with typed arguments.

Arguments and replies cross as msgpack, and are read back by the function's own type hints. vLLM's
RPC drops type information and loses large tensors, and its workers may share no disk.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from importlib import import_module
from typing import Any, Concatenate, ParamSpec, TypeVar, get_type_hints

import msgspec
import torch
from pydantic import BaseModel
from safetensors.torch import load, save
from torch import Tensor

from quantcheck._errors import UnmeasurableError
from quantcheck._hooks.worker import Worker

Tensors = dict[str, Tensor]
_Function = Callable[..., Any]
_Call = TypeVar("_Call", bound=_Function)
_Arguments = ParamSpec("_Arguments")

# By qualified name: the marked functions of the modules that this process has imported.
CALLS: dict[str, _Function] = {}
HOOKS: dict[str, _Function] = {}
_PER_RANK: set[_Function] = set()


@dataclass(frozen=True, slots=True)
class Hook:
    """A function marked with `hook`, and its packed arguments."""

    name: str
    arguments: bytes

    def attach(self, worker: Worker) -> None:
        function = _resolve(HOOKS, self.name)
        function(worker, **_unpack_arguments(function, self.arguments))


def worker_call(function: _Call) -> _Call:
    """Mark `function(worker, ...)` as one that `Session.call` may run in every worker.

    Only the first tensor-parallel rank of each pipeline stage replies, and a stage that returns
    None leaves the reply to another. Under disk offload, an argument called `site` or `group`
    names the layer whose weights are loaded for the call.
    """
    CALLS[qualified_name(function)] = function
    return function


def per_rank_call(function: _Call) -> _Call:
    """Mark a worker call to which every rank replies, since each has its own shard or disk."""
    _PER_RANK.add(function)
    return worker_call(function)


def hook(function: Callable[Concatenate[Worker, _Arguments], None]) -> Callable[_Arguments, Hook]:
    """Mark `function(worker, ...)` as one that attaches to `worker.hooked` before a pass runs.

    The driver calls it without the worker and with keywords only, and gives the resulting `Hook`
    to `Session.prefill` or `Session.run_hooked`.
    """
    name = qualified_name(function)
    HOOKS[name] = function

    @wraps(function)
    def bind(**arguments: Any) -> Hook:
        return Hook(name, pack(arguments))

    return bind  # type: ignore[return-value]


def qualified_name(function: _Function) -> str:
    return f"{function.__module__}:{function.__name__}"


def pack(value: Any) -> bytes:
    return msgspec.msgpack.encode(value, enc_hook=_encode)


def run(worker: Worker, call: _Function, arguments: dict[str, Any]) -> Any:
    """Run a worker call in this process, and return this rank's reply."""
    with torch.inference_mode():
        reply = call(worker, **arguments)
    return reply if worker.adapter.is_tp_rank0 or call in _PER_RANK else None


def serve(worker: Worker, name: str, arguments: bytes) -> bytes:
    """Run a worker call that came over RPC, and return the packed reply."""
    call = _resolve(CALLS, name)
    return pack(run(worker, call, _unpack_arguments(call, arguments)))


def unpack_reply(call: _Function, reply: bytes | str) -> Any:
    """Read a reply in the driver. A worker whose call failed sends its error as text."""
    if isinstance(reply, str):
        raise UnmeasurableError(reply)
    return _unpack(reply, get_type_hints(call)["return"] | None)


def _resolve(marked: dict[str, _Function], name: str) -> _Function:
    """Return a marked function of quantcheck's, importing its module the first time."""
    if not name.startswith("quantcheck."):
        raise LookupError(f"{name} is not part of quantcheck")
    if name not in marked:
        import_module(name.partition(":")[0])
    return marked[name]


def _unpack_arguments(function: _Function, packed: bytes) -> dict[str, Any]:
    hints = get_type_hints(function)
    arguments = msgspec.msgpack.decode(packed, type=dict[str, msgspec.Raw])
    return {name: _unpack(value, hints[name]) for name, value in arguments.items()}


def _unpack(data: bytes | msgspec.Raw, kind: Any) -> Any:
    return msgspec.msgpack.decode(data, type=kind, dec_hook=_decode)


def _encode(value: Tensor | BaseModel) -> Any:
    # safetensors refuses views.
    return save({"": value.contiguous()}) if isinstance(value, Tensor) else value.model_dump()


def _decode(kind: Any, value: Any) -> Any:
    return load(value)[""] if kind is Tensor else kind.model_validate(value)
