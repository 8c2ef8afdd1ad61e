"""The safetensors half of a recording."""

from collections.abc import Iterator
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor


class TensorFiles:
    """A recording's tensor files, each by its name without the suffix. `layout` has the names."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def write(self, name: str, tensors: dict[str, Tensor]) -> None:
        own = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
        save_file(own, self.path(name))

    def has(self, name: str) -> bool:
        return self.path(name).exists()

    def read(self, name: str) -> dict[str, Tensor]:
        return dict(self.each(name))

    def each(self, name: str, keys: list[str] | None = None) -> Iterator[tuple[str, Tensor]]:
        """Yield a file's tensors, or these of them, one at a time, for files that are large."""
        with safe_open(self.path(name), framework="pt") as file:
            for key in file.keys() if keys is None else keys:
                yield key, file.get_tensor(key)

    def path(self, name: str) -> Path:
        return self._folder / f"{name}.safetensors"
