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

# Gives tensors by their whole names. It is called only as their shard is written.
Making = Callable[[], dict[str, Tensor]]


class CheckpointPatch:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.changes: list[Change] = []
        # The modules that it puts in 16 bits.
        self.widened: set[str] = set()
        self.has_new_index = self.is_relisted = False
        # By file name: what is copied in its place, or None to leave it out.
        self._copies: dict[str, Path | None] = {}
        self._documents: dict[str, dict[str, Any]] = {}
        self.dropped: set[str] = set()
        self._made: dict[str, tuple[Path, Making]] = {}

    def note(self, code: str, what: str, modules: Iterable[str] = ()) -> None:
        self.changes.append(Change(finding=code, change=what, modules=list(modules)))

    def path(self, name: str) -> Path | None:
        path = self._copies.get(name, self.checkpoint.folder / name)
        return path if path and path.is_file() else None

    def copy(self, name: str, source: Path | None) -> None:
        self._copies[name] = source
        self._documents.pop(name, None)

    def document(self, name: str) -> dict[str, Any]:
        """A JSON file, which is saved as it is left."""
        if name not in self._documents:
            self._documents[name] = read_json_object(path) if (path := self.path(name)) else {}
        return self._documents[name]

    def configs(self) -> list[dict[str, Any]]:
        """config.json's, with those of its parts."""
        found = [self.document("config.json")]
        for config in found:
            found += (
                it for key, it in config.items() if key.endswith("config") and type(it) is dict
            )
        return found

    def quantization(self) -> list[dict[str, Any]]:
        """Its quantization config, in each place that holds it."""
        found = [it for it in self.configs() if "quant_method" in it]
        found += map(self.document, filter(self.path, QUANTIZATION_CONFIGS))
        if self.path("hf_quant_config.json"):
            own = self.document("hf_quant_config.json")
            found.append(own.get("quantization", own))
        return found

    def drop(self, names: Iterable[str]) -> None:
        self.dropped.update(names)

    def replace(
        self, key: str, old: Iterable[str], making: Making, shard: Path | None = None
    ) -> None:
        """The new tensors go into `shard`, or the first old one's. A later change to `key` wins."""
        tensors = self.checkpoint.tensors
        held = [name for name in old if name in tensors]
        self.drop(held)
        home = shard or tensors[held[0] if held else next(reversed(tensors))].file
        self._made[key] = home, making

    def write(self, target: Path, *, may_move: bool) -> None:
        """If `may_move`, the source is a folder of ours, and its unchanged files are moved."""
        source, shards = self.checkpoint.folder, self.shards()
        target.mkdir()
        places = {name: shard for shard, names in shards.items() for name in names}
        if self.checkpoint.index:
            listed = {name: source / it for name, it in self.checkpoint.index.items()}
            places |= {name: it for name, it in listed.items() if name in shards.get(it, ())}
        places = {name: it for name, it in places.items() if name not in self.dropped}
        for shard, names in shards.items():
            kept = [name for name in names if name not in self.dropped]
            makings = [making for home, making in self._made.values() if home == shard]
            if makings or kept != names:
                anew = target / shard.relative_to(source)
                places |= dict.fromkeys(_rewrite(shard, kept, makings, anew), shard)
                self._copies[shard.relative_to(source).as_posix()] = None
                self.has_new_index = True
        if self.has_new_index and (
            self.checkpoint.index or shards.keys() - {source / "model.safetensors"}
        ):
            self._index(places, target)
        for name, document in self._documents.items():
            if document != (read_json_object(path) if (path := self.path(name)) else {}):
                text = json.dumps(document, indent=2, ensure_ascii=False) + "\n"
                (target / name).write_text(text, encoding="utf-8", errors="backslashreplace")
        for name, path in self._copies.items():
            if path and path.is_file() and not (target / name).exists():
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, target / name)
        written = {it.relative_to(target).as_posix() for it in target.rglob("*") if it.is_file()}
        for name in written:
            if (source / name).is_file():
                copy_mode(source / name, target / name)
        copy_folder(source, target, {*written, *self._copies}, may_move=may_move)

    def shards(self) -> dict[Path, list[str]]:
        """Each weights file that vLLM loads, with the names of its tensors."""
        listed = self.checkpoint.index.values() if self.checkpoint.index else ()
        paths = {it.file for it in self.checkpoint.tensors.values()}
        if self.checkpoint.duplicates and not self.checkpoint.index:
            # A shard whose every tensor is in a later one too is no tensor's file.
            every = self.checkpoint.folder.glob("*.safetensors")
            paths |= {path for path in every if not path.name.startswith("consolidated")}
        found = {}
        for path in sorted(paths | {self.checkpoint.folder / it for it in listed}):
            with safe_open(path, framework="pt") as file:
                found[path] = list(file.keys())
        return found

    def _index(self, places: dict[str, Path], target: Path) -> None:
        files = {name: it.relative_to(self.checkpoint.folder) for name, it in places.items()}
        roots = (target, self.checkpoint.folder)
        total = 0
        for name in set(files.values()):
            with next(it / name for it in roots if (it / name).exists()).open("rb") as file:
                header = int.from_bytes(file.read(8), "little")
                total += os.fstat(file.fileno()).st_size - 8 - header
        index = self.document(INDEX)
        known = index["metadata"] if isinstance(index.get("metadata"), dict) else {}
        index["metadata"] = known | {"total_size": total}
        index["weight_map"] = {name: files[name].as_posix() for name in sorted(files)}


def _rewrite(shard: Path, kept: list[str], makings: list[Making], path: Path) -> list[str]:
    """Gives the names of the new tensors. A shard that is left with none at all is left out."""
    made = {name: it.contiguous() for making in makings for name, it in making().items()}
    with safe_open(shard, framework="pt") as file:
        if tensors := {name: file.get_tensor(name) for name in kept} | made:
            path.parent.mkdir(parents=True, exist_ok=True)
            save_file(tensors, path, file.metadata() or {"format": "pt"})
    return list(made)
