"""Where prompts come from: the package, a file, a data set or a list."""

import itertools
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from quantcheck._errors import QuantcheckError
from quantcheck._files import MB, parse_json, require_shallow
from quantcheck._options.declared import PromptSource, TemplateKwargs
from quantcheck._options.presets import PRESETS, Preset
from quantcheck._prompts import arrow
from quantcheck._prompts.delimited import delimited_rows
from quantcheck._prompts.images import Folders
from quantcheck._prompts.long_document import LONG, long_document
from quantcheck._prompts.rows import Prompt, Row, parse_row
from quantcheck._prompts.text_files import json_rows, text_rows

# Fourteen times the largest preset. More is run only when a slice asks for it.
MOST_UNASKED_ROWS = 1000
_MAX_TOTAL_BYTES = 64 * MB
_READERS = {
    ".txt": text_rows,
    ".json": json_rows,
    ".jsonl": json_rows,
    ".csv": delimited_rows,
    ".tsv": delimited_rows,
    ".parquet": arrow.parquet_rows,
}
_NOT_TEXT = re.compile(r"\.(xlsx?|ods|docx?|pdf|pkl|pickle|pth?|npy|arrow|gz|zip|zst|bz2|xz)")
_SPLIT = re.compile(r"(?P<name>[\w.-]+)?(?P<slice>\[(?P<start>\d{0,18}):(?P<stop>\d{0,18})\])?")


def load_prompts(
    source: PromptSource,
    preset: Preset,
    *,
    split: str | None = None,
    column: str | None = None,
    chat_template_kwargs: TemplateKwargs = None,
) -> list[Prompt]:
    """Read the prompts from a source, or the preset's built-in ones if it is None.

    `split` is a split's name, a slice of the rows, or both: `test[:200]`.
    """
    template_kwargs = parse_template_kwargs(chat_template_kwargs)
    if source is None:
        if split is not None or column is not None:
            raise QuantcheckError("--prompts-split and --prompts-column need --prompts.")
        return _builtin_prompts(preset, template_kwargs)
    selection = _SPLIT.fullmatch((split or "").replace(" ", ""))
    if selection is None:
        raise QuantcheckError(
            f"--prompts-split {split}: give a split, row numbers or both, as in test[:200]."
        )
    name = source_name(source) if isinstance(source, str | os.PathLike) else "The list of prompts"
    prompts, size, folders = [], 0, _folders(source)
    for origin, row in _selected(_rows(source, selection["name"], column), selection, name):
        prompts.append(parse_row(row, origin, column, template_kwargs, folders))
        size = add_size(size, prompts[-1], name)
    if not prompts:
        part = (
            f"has no rows in {selection[0]}"
            if selection["slice"]
            else "is empty: it holds no prompts"
        )
        raise QuantcheckError(f"{name} {part}.")
    if template_kwargs and not any(prompt.messages for prompt in prompts):
        raise QuantcheckError(
            "--chat-template-kwargs would change nothing: no prompt goes through the chat template."
        )
    return prompts


def add_size(size: int, prompt: Prompt, name: str) -> int:
    """Add a prompt's size to a running total, and refuse a total that is over the limit."""
    if (size := size + len(prompt.model_dump_json())) > _MAX_TOTAL_BYTES:
        raise QuantcheckError(
            f"{name}: the prompts to run come to over {_MAX_TOTAL_BYTES // MB} MB, which is the "
            "limit. Take fewer with --prompts-split."
        )
    return size


def with_prose(prompts: list[Prompt], preset: Preset) -> list[Prompt]:
    """The prompts, with the built-in prose added if they have none.

    With no reference, entropy and perplexity are judged on text of a known difficulty.
    """
    if any(prompt.is_known_prose for prompt in prompts):
        return prompts
    return [*prompts, *(prompt for prompt in _builtin_prompts(preset, {}) if prompt.is_known_prose)]


def source_name(source: PromptSource) -> str:
    """What a report calls a source of prompts."""
    if source is None:
        return "built-in"
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return "Dataset" if _is_dataset(source) else "list"


def _folders(source: PromptSource) -> Folders:
    """The folders that a source's relative image paths start from."""
    if not isinstance(source, str | os.PathLike):
        return (Path.cwd(),)
    text = os.path.expanduser(source)
    for path in map(Path, filter(os.path.exists, (text, text.rpartition(":")[0]))):
        return tuple(
            dict.fromkeys([(path if path.is_dir() else path.parent).absolute(), Path.cwd()])
        )
    return ()


def _rows(source: Any, split: str | None, column: str | None) -> Iterator[Row]:
    if isinstance(source, str | os.PathLike):
        return _named_rows(source, split, column)
    if _is_dataset(source):
        return arrow.dataset_rows(source, "The Dataset", split)
    # Iterating over a dictionary or a data frame gives its column names, which would pass for rows.
    is_table = isinstance(source, Mapping) or hasattr(source, "columns")
    if is_table or isinstance(source, bytes) or not isinstance(source, Iterable):
        raise QuantcheckError(
            f"prompts is a {type(source).__name__}. Give a path, a Dataset or a list of rows, "
            'such as frame.to_dict("records") or dataset.select(range(200)).'
        )
    _require_no_split("A list", split)
    return ((f"prompts[{index}]", row) for index, row in enumerate(source))


def _named_rows(
    source: str | os.PathLike[str], split: str | None, column: str | None
) -> Iterator[Row]:
    text = os.path.expanduser(source)
    if not text.strip():
        raise QuantcheckError("--prompts is empty: give a file, a folder or a data set's id.")
    path, (folder, _, subset) = Path(text), text.rpartition(":")
    suffix = path.suffix.lower()
    if os.path.isdir(path):
        return arrow.folder_rows(path, None, split)
    if not os.path.exists(path) and suffix not in _READERS:
        if os.path.isdir(folder):
            return arrow.folder_rows(Path(folder), subset, split)
        if isinstance(source, str) and (named := arrow.DATASET_ID.fullmatch(source)):
            return arrow.hub_rows(named, split)
    if _NOT_TEXT.fullmatch(suffix):
        raise QuantcheckError(f"Can't read {path}: save it as one of {', '.join(_READERS)}.")
    _require_no_split(str(path), split)
    # A pipe has no suffix.
    return _READERS.get(suffix, json_rows)(path, column)


def _is_dataset(source: Any) -> bool:
    datasets = sys.modules.get("datasets")
    kinds = ("Dataset", "IterableDataset", "DatasetDict", "IterableDatasetDict")
    return datasets is not None and isinstance(
        source, tuple(getattr(datasets, kind) for kind in kinds)
    )


def _require_no_split(name: str, split: str | None) -> None:
    if split is not None:
        raise QuantcheckError(
            f"{name} has no split {split}. For some of its rows, pass --prompts-split '[:200]'."
        )


def _selected(rows: Iterator[Row], selection: re.Match[str], name: str) -> Iterator[Row]:
    """The rows in the slice that was asked for. With no slice, a large source is refused."""
    if selection["slice"]:
        stop = int(selection["stop"]) if selection["stop"] else None
        yield from itertools.islice(rows, int(selection["start"] or 0), stop)
        return
    yield from itertools.islice(rows, MOST_UNASKED_ROWS)
    if next(rows, None):
        raise QuantcheckError(
            f"{name} has more than {MOST_UNASKED_ROWS:,} rows, which could take days. Say how "
            f"many to run: --prompts-split '{selection[0]}[:200]', or '{selection[0]}[:]' for all."
        )


def parse_template_kwargs(value: TemplateKwargs) -> dict[str, Any]:
    """The object that `--chat-template-kwargs` gives."""
    example = """'{"enable_thinking": false}'"""
    try:
        text = value if isinstance(value, str) else json.dumps(dict(value or {}), allow_nan=False)
        kwargs = parse_json(text)
    except (TypeError, ValueError, RecursionError) as error:
        raise QuantcheckError(
            f"--chat-template-kwargs is not JSON ({error}). Write it as {example}."
        ) from None
    if not isinstance(kwargs, dict):
        raise QuantcheckError(f"--chat-template-kwargs must be an object, such as {example}.")
    require_shallow(kwargs, "--chat-template-kwargs")
    return kwargs


def packaged_rows(name: str, preset: Preset) -> list[dict[str, Any]]:
    """A preset's rows from one of the package's files. Each names the smallest preset to use it."""
    order = list(PRESETS)
    text = resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
    rows = map(parse_json, text.splitlines())
    return [row for row in rows if order.index(row["preset"]) <= order.index(preset.name)]


def _builtin_prompts(preset: Preset, template_kwargs: dict[str, Any]) -> list[Prompt]:
    """A preset's built-in text prompts, on which mean KL is measured."""
    rows = packaged_rows("built_in.jsonl", preset)
    if preset.name != next(iter(PRESETS)):
        rows.append({"kind": LONG, "text": long_document(preset.longest_prompt)})
    prompts = [
        parse_row(row, f"built-in prompt {number}", template_kwargs=template_kwargs)
        for number, row in enumerate(rows, start=1)
    ]
    return [prompt.model_copy(update={"cut_to": preset.longest_prompt}) for prompt in prompts]
