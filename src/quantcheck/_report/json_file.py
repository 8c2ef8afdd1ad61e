"""Read and write the JSON report."""

import json
import os
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from quantcheck._errors import QuantcheckError
from quantcheck._files import MB, parse_json, read_text
from quantcheck._outputs import write_output
from quantcheck._schema.report import FORMAT_VERSION, Results

# Keys with a value for every token. Indented, they would be mostly spaces.
_PER_TOKEN_KEYS = ("tokens", "replays", "traces")
_MAX_REPORT_BYTES = 500 * MB


def read_results(path: str | os.PathLike[str]) -> Results:
    """Read a JSON report of this release or an earlier one, or raise with what is wrong with it."""
    try:
        data = parse_json(read_text(Path(path).expanduser(), _MAX_REPORT_BYTES))
    except ValueError as error:
        raise QuantcheckError(f"{path} is not JSON: {error}.") from None
    version = data.get("format_version") if isinstance(data, dict) else None
    if not isinstance(version, int):
        raise QuantcheckError(f"{path} is not a quantcheck report: it has no format_version.")
    if version > FORMAT_VERSION:
        raise QuantcheckError(
            f"{path} has format version {version}. Upgrade quantcheck to open it."
        )
    try:
        return Results.model_validate(data)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        raise QuantcheckError(f"{path} is a damaged report: {where}: {problem['msg']}.") from None


def load_baseline(path: str | os.PathLike[str] | None) -> Results | None:
    """Read the report that `--baseline` names, if it names one."""
    return None if path is None else read_results(path)


def write_results(path: str | os.PathLike[str], results: Results) -> None:
    members = (_member(key, value) for key, value in results.model_dump(mode="json").items())
    write_output(path, "{\n" + ",\n".join(members) + "\n}\n")


def _member(key: str, value: Any) -> str:
    """Format a top-level key and its value. A per-token list has one line for each prompt."""
    if key in _PER_TOKEN_KEYS and value:
        lines = (json.dumps(entry, separators=(",", ":"), allow_nan=False) for entry in value)
        text = "[\n " + ",\n ".join(lines) + "\n]"
    else:
        text = json.dumps(value, indent=1, allow_nan=False)
    return f" {json.dumps(key)}: " + text.replace("\n", "\n ")
