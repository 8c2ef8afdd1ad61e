"""Files on the Hugging Face Hub: whole, or a few bytes of one that is too large to fetch."""

import errno
import warnings
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from quantcheck._errors import QuantcheckError, describe, explained
from quantcheck._options.masking import Masked

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.model.v*", "*.codes", "*.jinja", "*.tiktoken"]
# A cache that another tool filled may lack the rest, which vLLM does not load either.
_LOADED_FILES = [
    *("config.json", "generation_config.json", "hf_quant_config.json", "*processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.*", "model.safetensors.index.json"),
]
# Other exports of the same weights, which some repositories keep beside the ones that vLLM loads.
_OTHER_EXPORTS = ["original/*", "onnx/*", "metal/*", "consolidated*"]
_TIMEOUT_SECONDS = 30
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN."


@dataclass(frozen=True, slots=True)
class Access:
    """How a serve command reaches the Hub, where that is not as this process would."""

    token: str | None = field(default=None, repr=False)
    cache: str | None = None
    is_offline: bool = False


@dataclass(frozen=True, slots=True)
class Remote:
    """A repository at one commit, whose weights were left on the Hub."""

    repo: str
    commit: str
    access: Access = field(default_factory=Access)

    def files(self) -> list[str]:
        from huggingface_hub import list_repo_files

        with explained(f"Can't list {self.repo}"):
            return list_repo_files(self.repo, revision=self.commit, token=self.access.token)

    def read(self, name: str, start: int, length: int) -> tuple[bytes, int]:
        """A range of a file's bytes, and its whole size. Raises FileNotFoundError."""
        import huggingface_hub as hub
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        url = hub.hf_hub_url(self.repo, name, revision=self.commit)
        headers = build_hf_headers(token=self.access.token)
        headers |= {"Range": f"bytes={start}-{start + length - 1}"}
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


def download(repo: str, revision: str | None, access: Access, *, weights: bool, code: bool) -> Path:
    """Download a snapshot, or find it in the cache. Its folder is named for its commit."""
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

    fetch = partial(
        snapshot_download,
        repo,
        revision=revision,
        token=access.token,
        cache_dir=access.cache,
        ignore_patterns=_OTHER_EXPORTS,
        tqdm_class=Delayed,
    )
    source = f"{repo}@{revision}" if revision else repo
    wanted = [
        *_SMALL_FILES,
        "README.md",
        *(["*.safetensors"] if weights else []),
        *(["*.py"] if code else []),
    ]
    try:
        try:
            folder = fetch(allow_patterns=wanted, local_files_only=access.is_offline)
        except OSError as error:
            # Offline, the client refuses a cached snapshot that lacks any file that was asked for.
            if not hasattr(error, "snapshot_path"):
                raise
            loaded = [*_LOADED_FILES, *(["model*.safetensors"] if weights else [])]
            folder = fetch(allow_patterns=loaded, local_files_only=True)
    except Exception as error:  # The client raises its own errors, its HTTP library's and OSError.
        if hasattr(error, "snapshot_path"):
            missing = str(error).partition("is incomplete: ")[2].partition(". Outgoing")[0]
            raise QuantcheckError(
                f"The Hub can't be reached, and only a part of {source} is cached: {missing}."
            ) from None
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise
        if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
            raise _gated(repo) from None
        reason = Masked(["--hf-token", access.token or ""]).scrubbed(describe(error))
        status = getattr(getattr(error, "response", None), "status_code", None)
        raise QuantcheckError(
            f"There is no folder {source}, and the Hugging Face Hub gave no such model "
            f"({reason:.300}).{f' If it is private: {_LOG_IN}' if status == 401 else ''}"
        ) from None
    return Path(folder)


def download_config(repo: str) -> Path:
    from huggingface_hub import hf_hub_download

    with explained(f"Can't fetch the config of {repo}"):
        return Path(hf_hub_download(repo, "config.json", etag_timeout=5))


def _gated(repo: str) -> QuantcheckError:
    return QuantcheckError(f"{repo} is gated. Accept its terms on the Hub, and then: {_LOG_IN}")
