"""Calls and replies as JSON text and safetensors bytes.

vLLM's RPC drops type information and loses large tensors, and its workers may share no disk.
"""

import json
from typing import Any

from safetensors.torch import load, save

from quantcheck._capture.instrument import Reply, Tensors
from quantcheck._errors import UnmeasurableError, describe


def pack(value: Any, tensors: Tensors) -> list[Any]:
    # safetensors refuses views and tensors that share memory.
    return [
        json.dumps(value),
        save({name: it.contiguous().clone() for name, it in tensors.items()}),
    ]


def unpack(text: str, data: bytes) -> tuple[Any, Tensors]:
    return json.loads(text), load(bytes(data))


def pack_error(error: Exception) -> list[Any]:
    return pack({"error": describe(error)}, {})


def pack_reply(reply: Reply) -> list[Any]:
    return pack({"value": reply.value}, reply.tensors)


def unpack_reply(text: str, data: bytes) -> Reply:
    body, tensors = unpack(text, data)
    if "error" in body:
        raise UnmeasurableError(body["error"])
    return Reply(body["value"], tensors)
