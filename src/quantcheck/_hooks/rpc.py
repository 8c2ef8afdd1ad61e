"""Calls to the workers' Instruments, as bytes that are read back by the call's own type hints.

vLLM's RPC drops type information and loses large tensors, and its workers may share no disk.
"""

from collections.abc import Callable
from typing import Any, get_type_hints

import msgspec
from pydantic import BaseModel
from safetensors.torch import load, save
from torch import Tensor

from quantcheck._errors import UnmeasurableError
from quantcheck._hooks.worker import CALLS, Instrument


def pack(value: Any) -> bytes:
    return msgspec.msgpack.encode(value, enc_hook=_plain)


def answer(instrument: Instrument, name: str, arguments: bytes) -> bytes:
    """The worker's side."""
    call, raw = CALLS[name], msgspec.msgpack.decode(arguments, type=dict[str, msgspec.Raw])
    hints = get_type_hints(call)
    return pack(instrument.handle(call, {key: _unpack(it, hints[key]) for key, it in raw.items()}))


def unpack_reply(call: Callable[..., Any], reply: bytes | str) -> Any:
    """The driver's side. A worker that could not answer sends its error as text."""
    if isinstance(reply, str):
        raise UnmeasurableError(reply)
    return _unpack(reply, get_type_hints(call)["return"] | None)


def _unpack(data: bytes | msgspec.Raw, kind: Any) -> Any:
    return msgspec.msgpack.decode(data, type=kind, dec_hook=_typed)


def _plain(value: Tensor | BaseModel) -> Any:
    # safetensors refuses views.
    return save({"": value.contiguous()}) if isinstance(value, Tensor) else value.model_dump()


def _typed(kind: Any, value: Any) -> Any:
    return load(value)[""] if kind is Tensor else kind.model_validate(value)
