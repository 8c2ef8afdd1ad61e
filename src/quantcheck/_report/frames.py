"""A report's tables as pandas frames."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from operator import attrgetter
from typing import Any

import pandas as pd

from quantcheck._report.candidates import Candidate
from quantcheck._report.text import readable
from quantcheck._schema.report import Choices, Layer, Replay, Results

_SIDES = ("reference", "quantized")


class _Frame(pd.DataFrame):  # type: ignore[misc]
    """A notebook would typeset whatever lies between two dollar signs in an answer."""

    @property
    def _constructor(self) -> type:
        return _Frame

    def _repr_html_(self) -> Any:
        with pd.option_context("display.html.use_mathjax", False):
            return super()._repr_html_()


def frame(rows: Iterable[Sequence[Any]], columns: dict[str, Any]) -> pd.DataFrame:
    """`columns` has each one's dtype, or None for text, whose control characters are escaped."""
    cells = ([readable(it) if isinstance(it, str) else it for it in row] for row in rows)
    dtypes = {name: dtype for name, dtype in columns.items() if dtype}
    return _Frame(list(cells), columns=list(columns)).astype(dtypes)


def frame_of(records: Iterable[object], columns: dict[str, Any]) -> pd.DataFrame:
    """Each column is the field of that name."""
    return frame(map(attrgetter(*columns), records), columns)


def layers(results: Results) -> pd.DataFrame:
    errors = ("own_error", "own_error_limit", "drift")
    figures = (*errors, "absmax", "absmax_reference", "kl_effect", "routing_agreement")
    columns = {"layer": int, **dict.fromkeys(figures, float), "non_finite": int}
    return frame_of(results.layers, columns).set_index("layer")


def modules(results: Results, layer: int | None = None) -> pd.DataFrame:
    own = (it for it in results.modules if layer in (None, it.layer))
    figures = dict.fromkeys(("error", "expected_error", "gain"), float)
    return frame_of(own, {"layer": "Int64", "module": None, "scheme": None, **figures})


def tokens(results: Results) -> pd.DataFrame:
    def top(choices: Choices | None) -> tuple[str | None, float | None]:
        return choices[0] if choices else (None, None)

    def rows() -> Iterable[Sequence[Any]]:
        for it in results.tokens:
            measured = (it.kl, it.agrees, it.entropy_reference, it.entropy_quantized)
            columns: list[Sequence[Any]] = [*measured, it.choices_reference, it.choices_quantized]
            filled = (column or [None] * len(it.text) for column in columns)
            for step, (*cells, theirs, ours) in enumerate(zip(it.text, *filled, strict=True)):
                yield it.prompt, it.first_position + step, *cells, *top(theirs), *top(ours)

    columns: dict[str, Any] = {"prompt": int, "position": int, "token": None, "kl": float}
    columns |= {"agrees": "boolean", "entropy_reference": float, "entropy_quantized": float}
    for side in _SIDES:
        columns |= {f"top_{side}": None, f"probability_{side}": float}
    return frame(rows(), columns)


def generations(results: Results) -> pd.DataFrame:
    asked = dict(enumerate(results.prompts))

    def rows() -> Iterable[Sequence[Any]]:
        for it in results.generations:
            prompt = asked.get(it.prompt)
            row = [it.prompt, prompt and prompt.kind, prompt and prompt.text, it.sampled]
            for said in (it.reference, it.quantized):
                if said:
                    row += [said.text, said.tokens, said.stopped, ", ".join(said.symptoms)]
                else:
                    row += [None] * 4
            yield row

    columns: dict[str, Any] = {"prompt": int, "kind": None, "prompt_text": None, "sampled": bool}
    for side in _SIDES:
        columns |= {side: None, f"tokens_{side}": "Int64", f"stopped_{side}": "boolean"}
        columns[f"symptoms_{side}"] = None
    return frame(rows(), columns)


def prompts(results: Results) -> pd.DataFrame:
    layered = {it.prompt for it in (*results.traces, *results.replays)}
    rows = (
        (index, it.kind, it.text, it.tokens, it.kl_mean, index in layered)
        for index, it in enumerate(results.prompts)
    )
    columns = {"prompt": int, "kind": None, "text": None, "tokens": int, "kl_mean": float}
    return frame(rows, columns | {"has_layers": bool}).set_index("prompt")


def errors(replays: list[Replay]) -> pd.DataFrame:
    rows = (
        (it.prompt, layer, position, *cells)
        for it in replays
        for layer, both in enumerate(zip_longest(it.own_error, it.drift, fillvalue=()))
        for position, cells in enumerate(zip_longest(it.text, *both))
    )
    places = {"prompt": int, "layer": int, "position": int, "token": None}
    return frame(rows, places | {"own_error": float, "drift": float})


def replayed_tokens(results: Results, layer: int) -> pd.DataFrame:
    """The worst first."""
    whole = errors(results.replays)
    own = whole[whole["layer"] == layer].drop(columns="layer")
    by = ["own_error", "drift"]
    return own.sort_values(by, ascending=False, na_position="first", ignore_index=True)


def candidates(lined_up: list[Candidate]) -> pd.DataFrame:
    def row(it: Candidate) -> Sequence[Any]:
        run, logits, paired = it.results.run, it.results.logits, it.paired
        figures = (logits.kl_mean, logits.top1_agreement) if logits else (None, None)
        facts = (it.name, it.results.verdict, run.format, run.quantized.weight_bytes)
        return *facts, *figures, paired.prompts, paired.kl, paired.difference, *paired.interval

    columns: dict[str, Any] = {"candidate": None, "verdict": None, "format": None}
    columns |= {"weight_bytes": "Int64", "kl_mean": float, "top1_agreement": float}
    columns |= {"paired_prompts": int, "paired_kl": float}
    columns |= dict.fromkeys(("difference", "difference_low", "difference_high"), float)
    return frame(map(row, lined_up), columns).set_index("candidate")


def channels(layer: Layer) -> pd.DataFrame:
    return frame_of(layer.worst_channels, {"channel": int, "share": float})
