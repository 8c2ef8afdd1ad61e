"""Where prompts come from: the package, a file or a list."""

import os
from collections.abc import Iterable
from importlib import resources
from pathlib import Path
from typing import Any

from quantcheck._errors import QuantcheckError
from quantcheck._files import parse_json, read_text
from quantcheck._options import PRESETS, Preset
from quantcheck._prompts.long_document import long_document
from quantcheck._prompts.rows import Prompt, parse_row

PromptSource = str | os.PathLike[str] | Iterable[Any] | None


def load_prompts(source: PromptSource, preset: Preset) -> list[Prompt]:
    if source is None:
        return _built_in(preset)
    if isinstance(source, str | os.PathLike):
        return _from_file(Path(source).expanduser())
    prompts = [parse_row(row, f"prompts[{index}]") for index, row in enumerate(source)]
    if not prompts:
        raise QuantcheckError("The list of prompts is empty.")
    return prompts


def source_name(source: PromptSource) -> str:
    if source is None:
        return "built-in"
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "list"


def _from_file(path: Path) -> list[Prompt]:
    prompts = []
    # Not splitlines(): a JSON string may hold U+2028 and other separators as they are.
    lines = read_text(path).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    for number, line in enumerate(lines, start=1):
        # Files joined with cat keep each part's BOM, and DOS tools end a file with Ctrl-Z.
        if line := line.strip().strip("\ufeff\x1a"):
            origin = f"{path}, line {number}"
            try:
                row = parse_json(line)
            except ValueError as error:
                raise QuantcheckError(
                    f"{origin}: not JSON ({getattr(error, 'msg', error)}). Each line is one row, "
                    'such as {"prompt": "Hello"}.'
                ) from None
            prompts.append(parse_row(row, origin))
    if not prompts:
        raise QuantcheckError(f"{path} is empty: it holds no prompts.")
    return prompts


def _built_in(preset: Preset) -> list[Prompt]:
    """Each row names the smallest preset that uses it."""
    order = list(PRESETS)
    text = resources.files(__package__).joinpath("built_in.jsonl").read_text(encoding="utf-8")
    rows = list(map(parse_json, text.splitlines()))
    rows = [row for row in rows if order.index(row["preset"]) <= order.index(preset.name)]
    if preset.name != order[0]:
        rows.append({"kind": "long", "text": long_document(preset.longest_prompt)})
    prompts = [parse_row(row, f"built-in prompt {n}") for n, row in enumerate(rows, start=1)]
    return [prompt.model_copy(update={"cut_to": preset.longest_prompt}) for prompt in prompts]
