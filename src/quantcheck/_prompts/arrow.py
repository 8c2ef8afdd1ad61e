"""Rows from Parquet files and from `datasets`. Both are read only as far as they are needed."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from quantcheck._errors import QuantcheckError, describe, explained
from quantcheck._prompts.rows import Row
from quantcheck._scratch import scratch_folder

DATASET_ID = re.compile(
    r"(?P<repo>\w[\w.-]*(/\w[\w.-]*)?)(:(?P<subset>[^@\s]+))?(@(?P<revision>\S+))?"
)
# The readers of `datasets` that parse plain data. Others decode media, or may unpickle.
_PLAIN_BUILDERS = ("arrow", "csv", "json", "parquet", "text")
_SAVED_TO_DISK = ("dataset_dict.json", "state.json")
# These name their own cause. Anything else is from `datasets`, Arrow, the Hub client or the OS.
_OWN_ERRORS = (QuantcheckError,)


def parquet_rows(path: Path, column: str | None) -> Iterator[Row]:
    import pyarrow.parquet

    with explained(f"Can't read {path} as Parquet", passing=_OWN_ERRORS), path.open("rb") as file:
        batches = pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=256)
        yield from _numbered(str(path), (row for batch in batches for row in batch.to_pylist()))


def folder_rows(folder: Path, subset: str | None, split: str | None) -> Iterator[Row]:
    """The rows of a local data set: data files, or the output of `save_to_disk`."""
    import datasets

    with explained(f"Can't read {folder} as a data set", passing=_OWN_ERRORS):
        if not any((folder / name).exists() for name in _SAVED_TO_DISK):
            yield from _streamed_rows(str(folder.resolve()), str(folder), subset, None, split)
        elif subset is not None:
            raise QuantcheckError(f"{folder} has no subsets, so it has no {subset}.")
        else:
            yield from dataset_rows(datasets.load_from_disk(str(folder)), str(folder), split)


def hub_rows(named: re.Match[str], split: str | None) -> Iterator[Row]:
    """The rows of a data set on the Hub. `named` is a match of `DATASET_ID`."""
    repo = named["repo"]
    failure = f"There is no file or folder {named[0]}, and the Hugging Face Hub gave no data set"
    with explained(failure, passing=_OWN_ERRORS):
        if repo.lower() in (*_PLAIN_BUILDERS, "pandas"):
            # `datasets` takes these for its readers, and would read the working folder.
            raise QuantcheckError(f"There is no file or folder {repo}.")
        yield from _streamed_rows(repo, named[0], named["subset"], named["revision"], split)


def dataset_rows(dataset: Any, name: str, split: str | None) -> Iterator[Row]:
    """The rows of a Dataset or an IterableDataset, or of a dictionary of them by split."""
    if isinstance(dataset, Mapping):
        split = _chosen_split(list(map(str, dataset)), name, split)
        dataset, name = dataset[split], f"{name}, split {split}"
    elif split is not None and split != str(dataset.split):
        raise QuantcheckError(f"{name} is a single split, so --prompts-split {split} can't apply.")
    with explained(f"Can't read {name}", passing=_OWN_ERRORS):
        yield from _numbered(name, _without_media(dataset.with_format(None)))


def _streamed_rows(
    path: str, name: str, subset: str | None, revision: str | None, split: str | None
) -> Iterator[Row]:
    import datasets

    # Release 3 would offer to run a data set's script. Later ones have no scripts.
    no_code = {"trust_remote_code": False} if datasets.__version__.startswith("3.") else {}
    # Streaming keeps nothing, but a builder takes a lock in its cache.
    with scratch_folder() as scratch:
        try:
            builder = datasets.load_dataset_builder(
                path, subset, revision=revision, cache_dir=str(scratch), **no_code
            )
        except ValueError as error:
            if "Config name is missing" not in str(error):
                raise
            raise QuantcheckError(
                f"{name} has several subsets ({describe(error):.400}). Name one as SOURCE:SUBSET."
            ) from None
        if builder.name not in _PLAIN_BUILDERS:
            raise QuantcheckError(
                f"{name} is a data set of the kind {builder.name}. Prompts are read only from "
                f"{', '.join(_PLAIN_BUILDERS)} files."
            )
        yield from dataset_rows(builder.as_streaming_dataset(), name, split)


def _chosen_split(splits: list[str], name: str, split: str | None) -> str:
    if split in splits or (split is None and len(splits) == 1):
        return split or splits[0]
    lacking = f"no split {split}" if split else "several splits"
    raise QuantcheckError(
        f"{name} has {lacking}. Choose one with --prompts-split: {', '.join(splits)}."
    )


def _without_media(dataset: Any) -> Any:
    """The data set with images left undecoded, and without audio and video, which need a codec."""
    for name, feature in (dataset.features or {}).items():
        inner = feature[0] if isinstance(feature, list) else getattr(feature, "feature", feature)
        if type(inner).__name__ == "Image":
            stored = type(inner)(decode=False)
            dataset = dataset.cast_column(name, stored if inner is feature else [stored])
        elif getattr(feature, "decode", False) and type(feature).__name__ != "Json":
            dataset = dataset.remove_columns(name)
    return dataset


def _numbered(name: str, rows: Iterable[dict[str, Any]]) -> Iterator[Row]:
    """Each row that holds anything, with its origin."""
    for number, row in enumerate(rows, start=1):
        if any(
            value.strip() if isinstance(value, str) else value is not None for value in row.values()
        ):
            yield (
                f"{name}, row {number}",
                {key: _without_nulls(value) for key, value in row.items()},
            )


def _without_nulls(value: Any) -> Any:
    """Drop null keys: Arrow gives each object every key that any object in its column has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
