"""Where a command may write."""

import os
from collections.abc import Iterable, Mapping
from os.path import realpath
from pathlib import Path

from quantcheck._checkpoint.guard import protected_files, require_no_model_file
from quantcheck._errors import QuantcheckError, trying_to
from quantcheck._files import is_stream, require_writable, scratch_beside, write_atomically
from quantcheck._options.declared import PathLike


def require_safe_outputs(
    outputs: Mapping[str, PathLike | None], inputs: Iterable[tuple[str, object]]
) -> None:
    """Refuse outputs that are unwritable, or would overwrite an input, a model or each other.

    `outputs` is by flag. Each input is its name in messages and its value, which need not be a
    path.
    """
    wanted = {
        flag: Path(output).expanduser() for flag, output in outputs.items() if output is not None
    }
    taken = {
        path: f"{label} in {path}"
        for label, value in inputs
        if wanted
        for path in _input_files(label, value)
    }
    for flag, path in wanted.items():
        require_writable(path)
        for other, label in taken.items():
            both_exist = os.path.exists(path) and os.path.exists(other)
            is_same = path.samefile(other) if both_exist else realpath(path) == realpath(other)
            if is_same and not is_stream(path):
                raise QuantcheckError(f"{flag} would overwrite {label}.")
        require_no_model_file(path, flag)
        taken[path] = f"the file that {flag} writes"


def out_folder(name: PathLike, outputs: Mapping[str, PathLike], models: Iterable[str] = ()) -> Path:
    """The folder that `--out` names, which must be replaceable and in none of these models.

    This fails now, not after the engines have run.
    """
    if not os.fspath(name).strip() or "\0" in os.fspath(name):
        raise QuantcheckError("--out needs the name of a folder.")
    out = Path(realpath(os.path.expanduser(name)))
    for model in map(os.path.expanduser, models):
        if os.path.isdir(model) and out.is_relative_to(realpath(model)):
            raise QuantcheckError(f"--out {name} is in {model}, which is never changed.")
    for flag, path in outputs.items():
        if Path(realpath(os.path.expanduser(path))).is_relative_to(out):
            raise QuantcheckError(f"{flag} can't be written into {name}, which is written whole.")
    with trying_to("write", name):
        if out.exists() and not out.is_dir():
            raise QuantcheckError(f"--out {name} is a file. Name a new folder.")
        if os.path.ismount(out) or out == Path.cwd().resolve():
            raise QuantcheckError(f"--out {name} can't be replaced whole. Name a folder inside it.")
        scratch = scratch_beside(out)
        scratch.mkdir(parents=True)
        scratch.rmdir()
    return out


def write_output(path: PathLike, text: str) -> None:
    """Write a report's file atomically, unless the path is a model's or a recording's."""
    require_no_model_file(Path(path).expanduser(), "A report")
    write_atomically(Path(path).expanduser(), text)


def _input_files(label: str, value: object) -> list[Path]:
    """The files that an input stands for. A value that is no path has none."""
    if not isinstance(value, str | os.PathLike) or "\0" in os.fspath(value):
        return []
    path = Path(os.path.expanduser(value))
    if label == "the prompts" and not os.path.exists(path) and ":" in path.name:
        path = Path(str(path).rpartition(":")[0])
    if not os.path.isdir(path):
        return [path]
    if label == "the prompts":
        return list(path.rglob("*"))
    return list(protected_files(path))
