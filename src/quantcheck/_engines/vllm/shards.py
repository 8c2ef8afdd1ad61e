"""Keep vLLM to the shards that were checked. With no index, it loads every safetensors file."""

from pathlib import Path
from typing import Any

from vllm.model_executor.model_loader import default_loader

from quantcheck._checkpoint.files import usual_shards


def leave_out_other_exports() -> None:
    indexed = default_loader.filter_duplicate_safetensors_files

    def checked(*args: Any, **kwargs: Any) -> list[str]:
        files = indexed(*args, **kwargs)
        names = usual_shards([Path(file).name for file in files])
        return [file for file in files if not names or Path(file).name in names]

    default_loader.filter_duplicate_safetensors_files = checked
