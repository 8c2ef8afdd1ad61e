"""A checkpoint's config and tensor headers."""

import math
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from safetensors import SafetensorError, safe_open

from quantcheck._checkpoint.locate import GGUF_ADVICE, Located
from quantcheck._errors import DamagedFileError, QuantcheckError
from quantcheck._files import parse_json

_INDEX = "model.safetensors.index.json"
_NESTED_CONFIGS = ("thinker_config", "text_config", "llm_config", "language_config")
_ALIASES = {
    "hidden_size": ("n_embd", "d_model"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads"),
    "max_position_embeddings": ("n_positions", "max_seq_len", "seq_length"),
}


@dataclass(frozen=True, slots=True)
class TensorInfo:
    file: Path
    dtype: str
    shape: tuple[int, ...]

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def bits(self) -> int:
        """Bits for each element. safetensors spells them into the dtype: BF16, F8_E4M3, U8."""
        width = re.search(r"\d+", self.dtype)
        return int(width[0]) if width else 8

    @property
    def bytes(self) -> int:
        return self.elements * self.bits // 8


@dataclass(frozen=True)
class Checkpoint:
    source: str
    folder: Path
    revision: str | None
    config: dict[str, Any]
    tensors: dict[str, TensorInfo]

    @property
    def text_config(self) -> dict[str, Any]:
        """The language model's part of the config, however deeply a wrapper nests it."""
        config = self.config
        for key in _NESTED_CONFIGS:
            if isinstance(config.get(key), dict):
                config = config[key]
        return config

    def size(self, key: str) -> int | None:
        """A positive whole number from the text config, under its usual name or an older one."""
        values = (self.text_config.get(name) for name in (key, *_ALIASES.get(key, ())))
        return next((value for value in values if isinstance(value, int) and value > 0), None)

    @property
    def context(self) -> int | None:
        return self.size("max_position_embeddings")

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.bytes for tensor in self.tensors.values())

    @property
    def kv_bytes_per_token(self) -> int:
        """What a 16-bit cache needs if every layer is full attention: an upper bound."""
        heads = self.size("num_attention_heads") or 1
        head_dim = self.size("head_dim") or (self.size("hidden_size") or 4096) // heads
        kv_heads = self.size("num_key_value_heads") or heads
        return 4 * (self.size("num_hidden_layers") or 32) * kv_heads * head_dim


def read_checkpoint(located: Located) -> Checkpoint:
    """Raises DamagedFileError for a broken checkpoint, QuantcheckError if it isn't one at all."""
    folder = located.folder
    shards = _shards(located)
    config = read_json_object(folder / "config.json")
    tensors: dict[str, TensorInfo] = {}
    for shard in shards:
        tensors |= _read_header(shard)
    if not tensors:
        raise DamagedFileError(f"{located.source} has no weights: its files hold no tensors.")
    return Checkpoint(located.source, folder, located.revision, config, tensors)


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = parse_json(path.read_text(encoding="utf-8"))
    except OSError as error:
        raise DamagedFileError(f"Can't read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise DamagedFileError(f"{path} is not the UTF-8 JSON that vLLM needs: {error}.") from None
    if not isinstance(value, dict):
        raise DamagedFileError(f"{path} is not a JSON object.")
    return value


def _shards(located: Located) -> list[Path]:
    folder, source = located.folder, located.source
    if (folder / _INDEX).exists():
        return _indexed_shards(folder / _INDEX)
    shards = sorted(folder.glob("*.safetensors"))
    if shards:
        return shards
    if any(folder.glob("*.gguf")):
        raise QuantcheckError(f"{source} holds GGUF files. {GGUF_ADVICE}")
    if any(any(folder.glob(pattern)) for pattern in ("*model*.bin", "*.pt", "*.pth")):
        raise QuantcheckError(
            f"{source} has only pickled weights, which can run code when loaded. "
            "Save the model as safetensors."
        )
    if not (folder / "config.json").exists():
        raise QuantcheckError(f"{source} is not a checkpoint: it has no config.json or weights.")
    raise DamagedFileError(f"{source} has no weights: there is no .safetensors file.")


def _indexed_shards(index: Path) -> list[Path]:
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(v, str) for v in weight_map.values()):
        raise DamagedFileError(f"{index} has no weight_map from tensors to files.")
    names = sorted(set(weight_map.values()))
    for name in names:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts or "\0" in name:
            raise DamagedFileError(f"{index} points outside its folder, to {name}.")
    return [index.parent / name for name in names]


def _read_header(shard: Path) -> dict[str, TensorInfo]:
    if not shard.is_file():
        raise DamagedFileError(f"The shard {shard} is missing.")
    try:
        with safe_open(shard, framework="numpy") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return {
                name: TensorInfo(shard, tensor.get_dtype(), tuple(tensor.get_shape()))
                for name, tensor in slices.items()
            }
    except (SafetensorError, OSError) as error:
        raise DamagedFileError(f"{shard} is truncated or damaged ({error}).") from None
