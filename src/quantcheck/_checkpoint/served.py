"""The files that `vllm serve` would load under its flags, which may come from several places."""

import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from quantcheck._checkpoint import model_files
from quantcheck._checkpoint.files import Checkpoint, read_json_object
from quantcheck._checkpoint.hub import Access
from quantcheck._checkpoint.locate import Located, hub_id, locate
from quantcheck._errors import DamagedFileError, QuantcheckError
from quantcheck._options.flags import EngineFlags, merged

_TRUE = ("1", "ON", "YES", "TRUE")


@dataclass(frozen=True, slots=True)
class LocalCopy:
    """A folder that replaces `source`, whose revision has been chosen already."""

    folder: Path
    source: str

    def __fspath__(self) -> str:
        return str(self.folder)


def locate_served(source: str, flags: EngineFlags, *, with_weights: bool = True) -> Located:
    """A model's folder, at the revision and with the Hub access that the flags give."""
    located = _fetched(source, flags.extra_value("--revision"), flags, with_weights=with_weights)
    if "--hf-config-path" in flags.names and not (located.folder / "config.json").exists():
        raise QuantcheckError(f"--hf-config-path: {source} needs a config.json too. Copy it there.")
    return located


def with_folders(flags: EngineFlags, model: str | os.PathLike[str]) -> EngineFlags:
    """The flags for this model, with each Hub id or path in them found on this machine."""
    source = model.source if isinstance(model, LocalCopy) else os.fspath(model)
    revision = flags.extra_value("--revision")
    named = _repository(source, "--revision", revision)
    tokenizer, folders = flags.extra_value("--tokenizer"), {}
    if tokenizer_revision := flags.extra_value("--tokenizer-revision"):
        repository = _repository(tokenizer or named, "--tokenizer-revision", tokenizer_revision)
        folders["--tokenizer"] = _folder("--tokenizer", repository, tokenizer_revision, flags)
    elif tokenizer is not None:
        folders["--tokenizer"] = _folder("--tokenizer", tokenizer, revision, flags)
    if (config := flags.extra_value("--hf-config-path")) is not None:
        folders["--hf-config-path"] = _folder("--hf-config-path", config, revision, flags)
    if (generation := flags.extra_value("--generation-config")) not in (None, "auto", "vllm"):
        folders["--generation-config"] = _folder("--generation-config", generation, None, flags)
    if code_revision := flags.extra_value("--code-revision"):
        _require_same_code(source, _repository(named, "--code-revision", code_revision), flags)
    if isinstance(model, LocalCopy):
        origin = ["--tokenizer", named] if tokenizer_revision and not tokenizer else []
        flags = flags.without(["--revision"]).followed_by(origin)
    return replace(flags, folders=tuple(folders.items()))


def as_served(checkpoint: Checkpoint, flags: EngineFlags) -> Checkpoint:
    """A checkpoint with the config that vLLM would build under these flags."""
    served = replace(checkpoint, flags=flags, overrides=flags.extra_object("--hf-overrides"))
    config = checkpoint.config
    if served.config_folder != checkpoint.folder:
        try:
            config = read_json_object(served.config_folder / "config.json")
        except DamagedFileError as error:
            raise QuantcheckError(f"--hf-config-path: {error}") from None
    # vLLM merges into a nested model's config, and replaces any other value whole.
    config = merged(
        config,
        served.overrides,
        lambda key: key.endswith("_config") and key != "quantization_config",
    )
    return replace(served, config=config)


def copy_flagged_files(checkpoint: Checkpoint, recorded_folder: Path) -> None:
    """In a recording's copy of a checkpoint, replace its own files with those that flags name."""
    tokenizer_code = model_files.tokenizer_code_files(checkpoint.tokenizer_folder)
    tokenizer = (*model_files.TOKENIZER, *model_files.CHAT_TEMPLATES, *tokenizer_code)
    for folder, patterns in (
        (checkpoint.config_folder, ("config.json",)),
        (checkpoint.generation_folder, ("generation_config.json",)),
        (checkpoint.tokenizer_folder, tokenizer),
    ):
        if folder == checkpoint.folder:
            continue
        for name in model_files.names_in(recorded_folder, patterns):
            (recorded_folder / name).unlink()
        for name in model_files.names_in(folder, patterns):
            (recorded_folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / name, recorded_folder / name)


def _repository(source: str, flag: str, revision: str | None) -> str:
    """`source` without its own `@revision`. Refuses a flag whose revision it can't have."""
    repository, pinned = hub_id(source) or (None, None)
    if revision and repository is None and os.path.isdir(os.path.expanduser(source)):
        raise QuantcheckError(
            f"{flag} chooses a revision on the Hub, and {source} is a folder. Give the Hub id, "
            f"or leave {flag} out."
        )
    if revision and pinned not in (None, revision):
        raise QuantcheckError(f"{source} and {flag} {revision} name two revisions. Keep one.")
    return repository or source


def _folder(flag: str, source: str, revision: str | None, flags: EngineFlags) -> str:
    """The local folder for a flag's Hub id or path, without weights. An error names the flag."""
    try:
        return str(_fetched(source, revision, flags, with_weights=False).folder)
    except QuantcheckError as error:
        raise QuantcheckError(f"{flag}: {error}") from None


def _fetched(
    source: str, revision: str | None, flags: EngineFlags, *, with_weights: bool
) -> Located:
    return locate(
        source,
        revision=revision,
        access=hub_access(flags),
        with_code=flags.trusts_code,
        with_weights=with_weights,
    )


def hub_access(flags: EngineFlags) -> Access:
    """The token and cache that the flags and their variables give."""
    variables = dict(flags.environment)
    home = variables.get("HF_HOME")
    return Access(
        token=flags.extra_value("--hf-token")
        or variables.get("HF_TOKEN")
        or variables.get("HUGGING_FACE_HUB_TOKEN"),
        cache=flags.extra_value("--download-dir")
        or variables.get("HF_HUB_CACHE")
        or variables.get("HUGGINGFACE_HUB_CACHE")
        or (os.path.join(home, "hub") if home else None),
        is_offline=variables.get("HF_HUB_OFFLINE", "").upper() in _TRUE,
    )


def _require_same_code(source: str, repository: str, flags: EngineFlags) -> None:
    """Refuse a `--code-revision` whose code differs from that of the weights' revision.

    An engine is given the snapshot's folder, and runs the code that lies in it.
    """

    def code(folder: Path) -> dict[str, bytes]:
        return {path.name: path.read_bytes() for path in folder.glob("*.py")}

    if not flags.trusts_code:
        return
    revision = flags.extra_value("--code-revision")
    checked = code(locate_served(source, flags, with_weights=False).folder)
    if checked and checked != code(Path(_folder("--code-revision", repository, revision, flags))):
        raise QuantcheckError(
            f"--code-revision {revision} has other code than the revision that holds the weights. "
            "Put both in one folder, and check that."
        )
