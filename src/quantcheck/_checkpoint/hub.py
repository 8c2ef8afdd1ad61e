"""Files on the Hugging Face Hub: whole, or a few bytes of one that is too large to fetch."""

import errno
import warnings
from dataclasses import dataclass
from pathlib import Path

from quantcheck._errors import QuantcheckError, describe, explained

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "README.md"]
# Other exports of the same weights, which some repositories keep beside the ones that vLLM loads.
_OTHER_EXPORTS = ["original/*", "onnx/*", "metal/*", "consolidated*"]
_TIMEOUT_SECONDS = 30
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN."


@dataclass(frozen=True, slots=True)
class Remote:
    """A repository at one commit, whose weights were left on the Hub."""

    repo: str
    commit: str

    def files(self) -> list[str]:
        from huggingface_hub import list_repo_files

        with explained(f"Can't list {self.repo}"):
            return list_repo_files(self.repo, revision=self.commit)

    def read(self, name: str, start: int, length: int) -> tuple[bytes, int]:
        """The bytes, and the whole file's size. Raises FileNotFoundError if there is none."""
        import huggingface_hub as hub
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        url = hub.hf_hub_url(self.repo, name, revision=self.commit)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{start + length - 1}"}
        with (
            explained(f"Can't read {name} of {self.repo}"),
            hub.get_session().stream(
                "GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS
            ) as response,
        ):
            status = response.status_code
            if status == 206:
                size = response.headers["content-range"].rpartition("/")[2]
                return response.read(), int(size)
        if status == 404:
            raise FileNotFoundError(name)
        if status in (401, 403):
            raise _gated(self.repo)
        if status == 416:
            return b"", 0
        raise QuantcheckError(f"Can't read part of {name} of {self.repo}: HTTP status {status}.")


def download(source: str, repo: str, revision: str | None, *, weights: bool, code: bool) -> Path:
    """The snapshot's folder, which is named for its commit."""
    with warnings.catch_warnings():
        # In a notebook with no widgets, tqdm warns and then shows its plain bar, which will do.
        warnings.filterwarnings("ignore", "IProgress not found")
        from huggingface_hub import snapshot_download
        from huggingface_hub.errors import GatedRepoError
        from huggingface_hub.utils.tqdm import tqdm

    class Delayed(tqdm):
        """No bar for a model that is already here."""

        def __init__(self, *args: object, **kwargs: object) -> None:
            super().__init__(*args, **kwargs | {"delay": 2, "leave": False})  # type: ignore[no-untyped-call]

    wanted = [*_SMALL_FILES, *(["*.safetensors"] if weights else []), *(["*.py"] if code else [])]
    try:
        folder = snapshot_download(
            repo,
            revision=revision,
            allow_patterns=wanted,
            ignore_patterns=_OTHER_EXPORTS,
            tqdm_class=Delayed,
        )
    except Exception as error:  # The client raises its own errors, its HTTP library's and OSError.
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise
        if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
            raise _gated(repo) from None
        status = getattr(getattr(error, "response", None), "status_code", None)
        raise QuantcheckError(
            f"There is no folder {source}, and the Hugging Face Hub gave no such model "
            f"({describe(error):.300}).{f' If it is private: {_LOG_IN}' if status == 401 else ''}"
        ) from None
    return Path(folder)


def download_config(repo: str) -> Path:
    from huggingface_hub import hf_hub_download

    with explained(f"Can't fetch the config of {repo}"):
        return Path(hf_hub_download(repo, "config.json", etag_timeout=5))


def _gated(repo: str) -> QuantcheckError:
    return QuantcheckError(f"{repo} is gated. Accept its terms on the Hub, and then: {_LOG_IN}")
