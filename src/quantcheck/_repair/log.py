"""The provenance of a repaired copy: quantcheck-repair.json, and its recipe.yaml."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from quantcheck._checkpoint.files import read_json_object
from quantcheck._errors import DamagedFileError
from quantcheck._files import write_atomically
from quantcheck._repair.patch import CheckpointPatch
from quantcheck._schema.report import Repair, Results

# Keys may be added under one version, and are never changed or removed.
LOG, LOG_VERSION = "quantcheck-repair.json", 1
RECIPE, OUTDATED_RECIPE = "recipe.yaml", "recipe.before-repair.yaml"


def retire_recipe(patch: CheckpointPatch, code: str) -> None:
    """Rename recipe.yaml, which llm-compressor would take for the recipe of the changed weights."""
    if recipe := patch.path(RECIPE):
        patch.replace_file(OUTDATED_RECIPE, recipe)
        patch.replace_file(RECIPE, None)
        patch.log(code, f"Renamed {RECIPE} to {OUTDATED_RECIPE}: it did not make these weights.")


def write_log(folder: Path, results: Results) -> None:
    """Write the changes and the copy's verdict. An earlier repair's log is kept under `earlier`."""
    path, repair, run = folder / LOG, results.repair or Repair(), results.run
    log: dict[str, Any] = {
        "format_version": LOG_VERSION,
        "changes": [change.model_dump() for change in repair.changes],
        "verdict": results.verdict,
        "checked_by": results.command,
        # A baseline is a path on this machine, and the folder may be published.
        "gate": {name: value for name, value in (run.gate or {}).items() if name != "baseline"},
        "findings": [
            finding.model_dump(include={"code", "severity", "allowed"})
            for finding in results.findings
            if finding.severity != "info"
        ],
        "unmended": [entry.model_dump() for entry in repair.unmended],
    }
    with suppress(DamagedFileError):
        log["earlier"] = read_json_object(path)
    write_atomically(path, json.dumps(log, indent=1) + "\n")
