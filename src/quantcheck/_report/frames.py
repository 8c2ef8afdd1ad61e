"""A report's tables as pandas DataFrames. docs/exploring.md lists their columns."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from quantcheck._report.candidates import Candidate
from quantcheck._report.summary import SIDES
from quantcheck._report.text import readable
from quantcheck._schema.report import Choices, Layer, Replay, Results

if TYPE_CHECKING:
    import pandas as pd


def frame(rows: Iterable[Sequence[Any]], columns: dict[str, Any]) -> "pd.DataFrame":
    """Build a DataFrame, with the control characters in its text escaped.

    `columns` has each column's dtype, or None for text.
    """
    from quantcheck._report.dataframe import NoMathJaxFrame

    cells = [[readable(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]
    dtypes = {name: dtype for name, dtype in columns.items() if dtype}
    return NoMathJaxFrame(cells, columns=list(columns)).astype(dtypes)


def _from_records(records: Iterable[object], columns: dict[str, Any]) -> "pd.DataFrame":
    """Build a DataFrame in which each column is the records' field of that name."""
    return frame(map(attrgetter(*columns), records), columns)


def layers(results: Results) -> "pd.DataFrame":
    errors = ("own_error", "own_error_limit", "drift")
    metrics = (*errors, "absmax", "absmax_reference", "kl_effect", "routing_agreement")
    columns = {"layer": int, **dict.fromkeys(metrics, float), "non_finite": int}
    return _from_records(results.layers, columns).set_index("layer")


def modules(results: Results, layer: int | None = None) -> "pd.DataFrame":
    selected = (module for module in results.modules if layer in (None, module.layer))
    metrics = dict.fromkeys(("error", "expected_error", "gain"), float)
    return _from_records(selected, {"layer": "Int64", "module": None, "scheme": None, **metrics})


def tokens(results: Results) -> "pd.DataFrame":
    def top(choices: Choices | None) -> tuple[str | None, float | None]:
        return choices[0] if choices else (None, None)

    def rows() -> Iterable[Sequence[Any]]:
        for scored in results.tokens:
            columns: list[Sequence[Any]] = [
                scored.kl,
                scored.agrees,
                scored.entropy_reference,
                scored.entropy_quantized,
                scored.choices_reference,
                scored.choices_quantized,
            ]
            filled = (column or [None] * len(scored.text) for column in columns)
            by_token = enumerate(zip(scored.text, *filled, strict=True), scored.first_position)
            for position, (*cells, reference, quantized) in by_token:
                yield scored.prompt, position, *cells, *top(reference), *top(quantized)

    columns: dict[str, Any] = {"prompt": int, "position": int, "token": None, "kl": float}
    columns |= {"agrees": "boolean", "entropy_reference": float, "entropy_quantized": float}
    for side in SIDES:
        columns |= {f"top_{side}": None, f"probability_{side}": float}
    return frame(rows(), columns)


def generations(results: Results) -> "pd.DataFrame":
    by_index = dict(enumerate(results.prompts))

    def rows() -> Iterable[Sequence[Any]]:
        for generation in results.generations:
            prompt = by_index.get(generation.prompt)
            kind, text = (prompt.kind, prompt.text) if prompt else (None, None)
            row = [generation.prompt, kind, text, generation.sampled]
            for answer in (generation.reference, generation.quantized):
                if answer:
                    row += [answer.text, answer.tokens, answer.stopped, ", ".join(answer.symptoms)]
                else:
                    row += [None] * 4
            yield row

    columns: dict[str, Any] = {"prompt": int, "kind": None, "prompt_text": None, "sampled": bool}
    for side in SIDES:
        columns |= {side: None, f"tokens_{side}": "Int64", f"stopped_{side}": "boolean"}
        columns[f"symptoms_{side}"] = None
    return frame(rows(), columns)


def prompts(results: Results) -> "pd.DataFrame":
    with_layers = {replay.prompt for replay in (*results.traces, *results.replays)}
    rows = (
        (index, prompt.kind, prompt.text, prompt.tokens, prompt.kl_mean, index in with_layers)
        for index, prompt in enumerate(results.prompts)
    )
    columns = {"prompt": int, "kind": None, "text": None, "tokens": int, "kl_mean": float}
    return frame(rows, columns | {"has_layers": bool}).set_index("prompt")


def token_errors(replays: list[Replay]) -> "pd.DataFrame":
    """Return own error and drift, with a row for each prompt, layer and position."""
    rows = (
        (replay.prompt, layer, position, *cells)
        for replay in replays
        for layer, errors in enumerate(zip_longest(replay.own_error, replay.drift, fillvalue=()))
        for position, cells in enumerate(zip_longest(replay.text, *errors))
    )
    keys = {"prompt": int, "layer": int, "position": int, "token": None}
    return frame(rows, keys | {"own_error": float, "drift": float})


def candidates(compared: list[Candidate]) -> "pd.DataFrame":
    def row(candidate: Candidate) -> Sequence[Any]:
        results, paired = candidate.results, candidate.paired
        run, logits = results.run, results.logits
        facts = (candidate.name, results.verdict, run.format, run.quantized.weight_bytes)
        metrics = (logits.kl_mean, logits.top1_agreement) if logits else (None, None)
        return *facts, *metrics, paired.prompts, paired.kl, paired.difference, *paired.interval

    columns: dict[str, Any] = {"candidate": None, "verdict": None, "format": None}
    columns |= {"weight_bytes": "Int64", "kl_mean": float, "top1_agreement": float}
    columns |= {"paired_prompts": int, "paired_kl": float}
    columns |= dict.fromkeys(("difference", "difference_low", "difference_high"), float)
    return frame(map(row, compared), columns).set_index("candidate")


def channels(layer: Layer) -> "pd.DataFrame":
    return _from_records(layer.worst_channels, {"channel": int, "share": float})
