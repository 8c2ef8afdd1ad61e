"""From what the user typed, a folder or a Hub id, to a folder on this machine."""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

from quantcheck._errors import QuantcheckError, describe

_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>\S+))?")
_MODEL_FILES = ["*.safetensors", "*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
# Other exports of the same weights, which some repositories keep beside the ones that vLLM loads.
_OTHER_EXPORTS = ["original/*", "onnx/*", "metal/*", "consolidated*"]

GGUF_ADVICE = (
    "quantcheck compares safetensors checkpoints. For GGUF, use llama.cpp's "
    "`llama-perplexity --kl-divergence`."
)


@dataclass(frozen=True, slots=True)
class Located:
    source: str
    folder: Path
    revision: str | None = None


def locate(source: str, *, with_code: bool = False) -> Located:
    if not source.strip():
        raise QuantcheckError("A model's name is empty: give a folder or a Hub id.")
    path = Path(source).expanduser()
    try:
        if path.is_dir():
            return Located(source, path.resolve())
        if source.lower().endswith(".gguf") or _starts_as_gguf(path):
            raise QuantcheckError(f"{source} is a GGUF file. {GGUF_ADVICE}")
        if path.exists():
            raise QuantcheckError(f"{source} is a file. Give the checkpoint's folder instead.")
        hub_id = _HUB_ID.fullmatch(source)
    except OSError as error:
        raise QuantcheckError(f"Can't read {source}: {error.strerror}.") from None
    if hub_id is None:
        raise QuantcheckError(f"There is no folder {source}.")
    return _download(source, hub_id["repo"], hub_id["revision"], with_code)


def _starts_as_gguf(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def _download(source: str, repo: str, revision: str | None, with_code: bool) -> Located:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Delayed(tqdm):
        """No bar for a model that is already here."""

        def __init__(self, *args: object, **kwargs: object) -> None:
            super().__init__(*args, **kwargs | {"delay": 2, "leave": False})  # type: ignore[no-untyped-call]

    try:
        folder = snapshot_download(
            repo,
            revision=revision,
            allow_patterns=[*_MODEL_FILES, *(["*.py"] if with_code else [])],
            ignore_patterns=_OTHER_EXPORTS,
            tqdm_class=Delayed,
        )
    except Exception as error:  # The client raises its own errors, its HTTP library's and OSError.
        raise QuantcheckError(
            f"There is no folder {source}, and the Hugging Face Hub gave no such model "
            f"({textwrap.shorten(describe(error), 160)})."
        ) from None
    return Located(source, Path(folder), Path(folder).name)
