"""Changes to a checkpoint, gathered and then written as a new folder, one shard at a time."""

import json
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from quantcheck._checkpoint.files import INDEX, Checkpoint, read_json_object
from quantcheck._checkpoint.model_files import QUANTIZATION_CONFIGS
from quantcheck._repair.copying import copy_folder, copy_mode
from quantcheck._schema.report import Change

# Returns tensors by their full names. It is called only as their shard is written.
TensorFactory = Callable[[], dict[str, Tensor]]


class CheckpointPatch:
    """Pending changes to a checkpoint's tensors and files. Nothing is written until `write`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.changes: list[Change] = []
        # The tensors that are deleted or replaced.
        self.dropped: set[str] = set()
        # The modules that it puts in 16 bits.
        self.kept_in_16_bits: set[str] = set()
        self.needs_new_index = False
        self.has_new_ignore_list = False
        # By file name: what is copied in its place, or None to leave it out.
        self._replaced_files: dict[str, Path | None] = {}
        self._json_files: dict[str, dict[str, Any]] = {}
        # By the key given to `replace_tensors`: the shard, and what makes its new tensors.
        self._factories: dict[str, tuple[Path, TensorFactory]] = {}

    def log(self, code: str, description: str, modules: Iterable[str] = ()) -> None:
        """Describe a change, for the report and the repair log. `code` is the finding's."""
        self.changes.append(Change(finding=code, change=description, modules=list(modules)))

    def path(self, name: str) -> Path | None:
        """Return the file that would be copied under this name, or None if there is none."""
        path = self._replaced_files.get(name, self.checkpoint.folder / name)
        return path if path and path.is_file() else None

    def replace_file(self, name: str, source: Path | None) -> None:
        """Copy `source` in place of a file, or leave the file out if `source` is None."""
        self._replaced_files[name] = source
        self._json_files.pop(name, None)

    def json_file(self, name: str) -> dict[str, Any]:
        """Return a JSON file's content, to be edited in place. It is written if it has changed."""
        if name not in self._json_files:
            self._json_files[name] = self._unedited_json(name)
        return self._json_files[name]

    def configs(self) -> list[dict[str, Any]]:
        """Return config.json's content and every config that is nested in it, to be edited."""
        configs = [self.json_file("config.json")]
        for config in configs:
            configs += (
                value
                for key, value in config.items()
                if key.endswith("config") and type(value) is dict
            )
        return configs

    def quantization_configs(self) -> list[dict[str, Any]]:
        """Return the quantization config from each place that holds it, to be edited."""
        configs = [config for config in self.configs() if "quant_method" in config]
        configs += map(self.json_file, filter(self.path, QUANTIZATION_CONFIGS))
        if self.path("hf_quant_config.json"):
            modelopt = self.json_file("hf_quant_config.json")
            configs.append(modelopt.get("quantization", modelopt))
        return configs

    def drop_tensors(self, names: Iterable[str]) -> None:
        self.dropped.update(names)

    def replace_tensors(
        self, key: str, old_names: Iterable[str], factory: TensorFactory, shard: Path | None = None
    ) -> None:
        """Drop the old tensors, and write the factory's into `shard` or the first old one's shard.

        A later call with the same `key` wins.
        """
        tensors = self.checkpoint.tensors
        stored = [name for name in old_names if name in tensors]
        self.drop_tensors(stored)
        shard = shard or tensors[stored[0] if stored else next(reversed(tensors))].file
        self._factories[key] = shard, factory

    def write(self, target: Path, *, may_move: bool) -> None:
        """Write the patched checkpoint to the new folder `target`.

        If `may_move`, the source is a folder of ours, and its unchanged files are moved.
        """
        source = self.checkpoint.folder
        target.mkdir()
        self._write_shards(target)
        for name, content in self._json_files.items():
            if content != self._unedited_json(name):
                text = json.dumps(content, indent=2, ensure_ascii=False) + "\n"
                (target / name).write_text(text, encoding="utf-8", errors="backslashreplace")
        for name, path in self._replaced_files.items():
            if path and path.is_file() and not (target / name).exists():
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, target / name)
        written = {
            path.relative_to(target).as_posix() for path in target.rglob("*") if path.is_file()
        }
        for name in written:
            if (source / name).is_file():
                copy_mode(source / name, target / name)
        copy_folder(source, target, {*written, *self._replaced_files}, may_move=may_move)

    def shards(self) -> dict[Path, list[str]]:
        """Return each weights file that vLLM loads, with the names of its tensors."""
        checkpoint = self.checkpoint
        paths = {header.file for header in checkpoint.tensors.values()}
        if checkpoint.index:
            paths |= {checkpoint.folder / file for file in checkpoint.index.values()}
        elif checkpoint.duplicates:
            # A shard whose every tensor is in a later one too is no tensor's file.
            every = checkpoint.folder.glob("*.safetensors")
            paths |= {path for path in every if not path.name.startswith("consolidated")}
        names = {}
        for path in sorted(paths):
            with safe_open(path, framework="pt") as file:
                names[path] = list(file.keys())
        return names

    def _unedited_json(self, name: str) -> dict[str, Any]:
        return read_json_object(path) if (path := self.path(name)) else {}

    def _write_shards(self, target: Path) -> None:
        """Write the shards whose tensors change, and update the index if there is to be one."""
        source, index, shards = self.checkpoint.folder, self.checkpoint.index, self.shards()
        shard_of = {name: shard for shard, names in shards.items() for name in names}
        if index:
            listed = {name: source / file for name, file in index.items()}
            shard_of |= {
                name: shard for name, shard in listed.items() if name in shards.get(shard, ())
            }
        shard_of = {name: shard for name, shard in shard_of.items() if name not in self.dropped}
        for shard, names in shards.items():
            kept = [name for name in names if name not in self.dropped]
            factories = [factory for path, factory in self._factories.values() if path == shard]
            if factories or kept != names:
                relative = shard.relative_to(source)
                new_names = _rewrite_shard(shard, kept, factories, target / relative)
                shard_of |= dict.fromkeys(new_names, shard)
                self._replaced_files[relative.as_posix()] = None
                self.needs_new_index = True
        if self.needs_new_index and (index or shards.keys() - {source / "model.safetensors"}):
            self._update_index(shard_of, target)

    def _update_index(self, shard_of: dict[str, Path], target: Path) -> None:
        source = self.checkpoint.folder
        files = {name: shard.relative_to(source) for name, shard in shard_of.items()}
        total_size = 0
        for relative in set(files.values()):
            root = target if (target / relative).exists() else source
            with (root / relative).open("rb") as file:
                header_size = int.from_bytes(file.read(8), "little")
                total_size += os.fstat(file.fileno()).st_size - 8 - header_size
        index = self.json_file(INDEX)
        metadata = index["metadata"] if isinstance(index.get("metadata"), dict) else {}
        index["metadata"] = metadata | {"total_size": total_size}
        index["weight_map"] = {name: files[name].as_posix() for name in sorted(files)}


def _rewrite_shard(
    shard: Path, kept: list[str], factories: list[TensorFactory], path: Path
) -> list[str]:
    """Write a shard's kept and new tensors to `path`, and return the new ones' names.

    A shard that is left with no tensor is not written.
    """
    new = {name: tensor.contiguous() for factory in factories for name, tensor in factory().items()}
    with safe_open(shard, framework="pt") as file:
        if tensors := {name: file.get_tensor(name) for name in kept} | new:
            path.parent.mkdir(parents=True, exist_ok=True)
            save_file(tensors, path, file.metadata() or {"format": "pt"})
    return list(new)
