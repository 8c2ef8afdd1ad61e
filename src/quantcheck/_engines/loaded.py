"""Facts about a loaded model that all engines report the same way."""

import json
import platform
from typing import Any

import torch


def device_name(device_type: str) -> str:
    if device_type == "cuda":
        return torch.cuda.get_device_name()
    if device_type == "cpu":
        return f"CPU ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"
    return device_type


def plain_settings(config: Any) -> dict[str, Any]:
    """A transformers config as JSON values, with its defaults filled in."""
    left_out = ("quantization_config", "_name_or_path")
    settings = {key: value for key, value in config.to_dict().items() if key not in left_out}
    plain: dict[str, Any] = json.loads(json.dumps(settings, default=str))
    return plain
