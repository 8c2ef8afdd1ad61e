"""A checkpoint's config and tensor headers."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any

from quantcheck._checkpoint.experts import expert_part
from quantcheck._checkpoint.headers import TensorInfo, read_header
from quantcheck._checkpoint.locate import GGUF_ADVICE, Located, is_recording
from quantcheck._errors import DamagedFileError, QuantcheckError, trying_to
from quantcheck._files import parse_json
from quantcheck._options.flags import EngineFlags

_LARGEST_JSON = 2**28
_MOST_DAMAGE_NAMED = 5
_REMOTE_READERS = 8
INDEX = "model.safetensors.index.json"
_NESTED_CONFIGS = ("thinker_config", "text_config", "llm_config", "language_config")
_ALIASES = {
    "hidden_size": ("n_embd", "d_model"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads"),
    "max_position_embeddings": ("n_positions", "max_seq_len", "seq_length"),
}


@dataclass(frozen=True)
class Checkpoint(Located):
    """A model's config and tensor headers, with the flags that it is served under."""

    config: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, TensorInfo] = field(default_factory=dict)
    # Each tensor's shard, if there is an index.
    index: dict[str, str] | None = None
    # Tensors that more than one shard holds.
    duplicates: tuple[str, ...] = ()
    # In a recording, this file is all that is left of the tensors' values.
    sketches: Path | None = None
    # What `--hf-overrides` has changed in `config`.
    overrides: dict[str, Any] = field(default_factory=dict)
    # The flags that it is served with, which may name other files than its own.
    flags: EngineFlags = field(default_factory=EngineFlags)

    @property
    def config_folder(self) -> Path:
        """The folder whose config.json vLLM reads."""
        return Path(self.flags.extra_value("--hf-config-path") or self.folder)

    @property
    def generation_folder(self) -> Path:
        """The folder whose generation_config.json vLLM reads."""
        return Path(dict(self.flags.folders).get("--generation-config") or self.config_folder)

    @property
    def tokenizer_folder(self) -> Path:
        return Path(self.flags.extra_value("--tokenizer") or self.folder)

    @property
    def text_config(self) -> dict[str, Any]:
        """The language model's part of the config, however deeply a wrapper nests it."""
        return text_config(self.config)

    def size(self, key: str) -> int | None:
        """A positive whole number from the text config, under its usual name or an older one."""
        values = (self.text_config.get(name) for name in (key, *_ALIASES.get(key, ())))
        return next((value for value in values if isinstance(value, int) and value > 0), None)

    @property
    def context(self) -> int | None:
        """The longest sequence that the config allows, in tokens."""
        return self.size("max_position_embeddings")

    @property
    def has_weights_here(self) -> bool:
        """Whether its tensors' values are on this machine, unlike a recording's or the Hub's."""
        files = {tensor.file for tensor in self.tensors.values()}
        return self.sketches is None and all(file.is_file() for file in files)

    @cached_property
    def has_experts(self) -> bool:
        return any(map(expert_part, self.tensors))

    def ranks(self, flags: EngineFlags) -> int:
        """How many ranks share one copy of it. Data-parallel ranks share an MoE model's experts."""
        return flags.ranks * (flags.replicas_here if self.has_experts else 1)

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.bytes for tensor in self.tensors.values())

    @property
    def kv_bytes_per_token(self) -> int:
        """An upper bound on a 16-bit KV cache: as if every layer were full attention."""
        heads = self.size("num_attention_heads") or 1
        head_dim = self.size("head_dim") or (self.size("hidden_size") or 4096) // heads
        kv_heads = self.size("num_key_value_heads") or heads
        return 4 * (self.size("num_hidden_layers") or 32) * kv_heads * head_dim


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    for key in _NESTED_CONFIGS:
        if isinstance(config.get(key), dict):
            config = config[key]
    return config


def read_checkpoint(located: Located) -> Checkpoint:
    """Read a checkpoint's config and headers, and none of its tensors' values.

    Raises DamagedFileError for a broken checkpoint, and QuantcheckError if it isn't one at all.
    """
    folder = located.folder
    if is_recording(folder):
        raise QuantcheckError(
            f"{located.source} is a recording, which has no weights to run. It can only be "
            "the reference of `compare` or `lint`."
        )
    index = _read_index(folder / INDEX) if (folder / INDEX).exists() else None
    names = _unindexed_shards(located) if index is None else sorted(set(index.values()))
    config = read_json_object(folder / "config.json")
    tensors: dict[str, TensorInfo] = {}
    duplicates: list[str] = []
    for header in _read_headers(located, [folder / name for name in names]):
        duplicates += [name for name in header if name in tensors]
        tensors |= header
    if not tensors:
        raise DamagedFileError(f"{located.source} has no weights: its files hold no tensors.")
    place = (located.source, folder, located.revision, located.remote)
    return Checkpoint(*place, config, tensors, index, tuple(duplicates))


def read_json_object(path: Path) -> dict[str, Any]:
    """Read one of a model's JSON files. Raises DamagedFileError."""
    try:
        with trying_to("read", path, DamagedFileError):
            if path.stat().st_size > _LARGEST_JSON or not path.is_file():
                raise ValueError("it is too large, or not a plain file")
            value = parse_json(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise DamagedFileError(f"{path} is not the UTF-8 JSON that vLLM needs: {error}.") from None
    if not isinstance(value, dict):
        raise DamagedFileError(f"{path} is not a JSON object.")
    return value


def usual_shards(names: list[str]) -> list[str]:
    """The weight files less Mistral's own export of the same weights, which may lie beside them."""
    return [name for name in names if not name.startswith("consolidated")]


def _unindexed_shards(located: Located) -> list[str]:
    """The weight files of a checkpoint that has no index, or an error that says why it has none."""
    folder, source = located.folder, located.source
    names = [path.name for path in folder.glob("*.safetensors")]
    if located.remote and "model.safetensors" not in names:
        names = [
            name
            for name in located.remote.files()
            if name.endswith(".safetensors") and "/" not in name
        ]
    if usual := usual_shards(names):
        return sorted(usual)
    if (folder / "params.json").exists():
        raise QuantcheckError(
            f"{source} is in Mistral's own format, which quantcheck can't read. Check its export "
            "for transformers."
        )
    if names:
        return sorted(names)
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


def _read_index(index: Path) -> dict[str, str]:
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(
        isinstance(file, str) for file in weight_map.values()
    ):
        raise DamagedFileError(f"{index} has no weight_map from tensors to files.")
    for name in sorted(set(weight_map.values())):
        path = PurePosixPath(name.replace("\\", "/"))
        if path.is_absolute() or ".." in path.parts or not name.isprintable():
            raise DamagedFileError(f"{index} points outside its folder, to {name}.")
    return weight_map


def _read_headers(located: Located, shards: list[Path]) -> list[dict[str, TensorInfo]]:
    """Read each shard's header. One DamagedFileError names every damaged shard."""

    def read(shard: Path) -> dict[str, TensorInfo] | str:
        try:
            return read_header(shard, partial(located.read, shard))
        except DamagedFileError as error:
            return str(error)

    if located.remote:
        with ThreadPoolExecutor(_REMOTE_READERS) as pool:
            results = list(pool.map(read, shards))
    else:
        results = list(map(read, shards))
    if damage := [result for result in results if isinstance(result, str)]:
        rest = len(damage) - _MOST_DAMAGE_NAMED
        more = [f"{rest} more shards are damaged or missing."] if rest > 0 else []
        raise DamagedFileError(" ".join([*damage[:_MOST_DAMAGE_NAMED], *more]))
    return [result for result in results if not isinstance(result, str)]


def has_processor(checkpoint: Checkpoint) -> bool:
    """Whether a checkpoint has an image processor's config. Raises DamagedFileError."""
    paths = (checkpoint.folder / f"{stem}_config.json" for stem in ("preprocessor", "processor"))
    preprocessor, processor = (read_json_object(path) if path.exists() else None for path in paths)
    return preprocessor is not None or "image_processor" in (processor or ())
