"""One prompt: both answers, KL by token, and error by layer and token."""

import bisect
from typing import TYPE_CHECKING

from quantcheck import _report
from quantcheck._errors import QuantcheckError
from quantcheck._report import passages
from quantcheck._report.tables import Table
from quantcheck._report.text import number, percent, quoted, shortened
from quantcheck._report.views import as_text, for_terminal
from quantcheck._schema.report import Replay, Results

if TYPE_CHECKING:
    import pandas as pd
    import plotly.graph_objects as go

_ERROR_SHADES = (0.05, 0.1, 0.2, 0.4, 0.8)
_MOST_COLUMNS = 160
_ABSENT = "This prompt has no figures by layer. `quantcheck.explore` gives them for any prompt."


class PromptView:
    def __init__(self, results: Results, index: int) -> None:
        self._index, self._answers = index, [it for it in results.generations if it.prompt == index]
        self._tokens = next((it for it in results.tokens if it.prompt == index), None)
        replays = [it for it in (*results.traces, *results.replays) if it.prompt == index][:1]
        self._replay: Replay | None = next(iter(replays), None)
        own = {"tokens": [self._tokens] if self._tokens else [], "replays": replays}
        self._results = results.model_copy(update=own)

    @property
    def kl(self) -> float | None:
        """The mean over its scored tokens."""
        return self._results.prompts[self._index].kl_mean

    @property
    def answers(self) -> dict[str, str]:
        """The greedy ones, under `reference` and `quantized`."""
        greedy = (it for it in self._answers if not it.sampled)
        sides = ((side, getattr(it, side)) for it in greedy for side in ("reference", "quantized"))
        return {side: said.text for side, said in sides if said}

    @property
    def parts_at(self) -> int | None:
        """The layer at which its worst token's prediction parts from the reference's."""
        return self._replay.partings[0].layer if self._replay and self._replay.partings else None

    @property
    def tokens(self) -> "pd.DataFrame":
        """Its rows of `Report.tokens`."""
        return _report.frames.tokens(self._results)

    @property
    def errors(self) -> "pd.DataFrame":
        """A row for each layer and position: own error and drift."""
        return _report.frames.errors(self._results.replays).drop(columns="prompt")

    def channels(self, position: int) -> "pd.DataFrame":
        """At this position: the layer with most own error, and the channels that hold it."""
        if self._replay is None or not self._replay.channels:
            raise QuantcheckError(_ABSENT)
        if position not in range(len(self._replay.channels)):
            raise QuantcheckError(f"It has positions 0 to {len(self._replay.channels) - 1}.")
        rows = [
            (self._replay.worst_layers[position], *it) for it in self._replay.channels[position]
        ]
        return _report.frames.frame(rows, {"layer": int, "channel": int, "share": float})

    def figure(self) -> "go.Figure":
        """Own error and drift by layer and token, in Plotly."""
        return _report.plotting.standalone(
            _report.plots.plots_of(self._results), "heatmap", self._results
        )

    def _repr_html_(self) -> str:
        return _report.pages.fragment(
            "prompt",
            results=self._results,
            answers=self._answers,
            view=self._passage(),
            partings=self._partings(),
            grid=self._grid(),
            edges=_ERROR_SHADES,
            absent=_ABSENT,
        )

    def __repr__(self) -> str:
        asked, passage = self._results.prompts[self._index].text, self._passage()
        lines = [f"Prompt {self._index}: {shortened(asked, 200)}"]
        lines += [f"{side}: {shortened(text, 400)}" for side, text in self.answers.items()]
        lines += [f"Mean KL {number(self.kl)}"] * bool(self._tokens and self._tokens.kl)
        lines += [_ABSENT] * (self._replay is None)
        return as_text(
            for_terminal(lines, [*([passage.worst] if passage else []), self._partings()])
        )

    def _passage(self) -> passages.Passages | None:
        return passages.whole_passage(self._results, self._tokens) if self._tokens else None

    def _partings(self) -> Table:
        replay, tokens, rows = self._replay, self._tokens, []
        if replay and tokens:
            for it in replay.partings:
                step, row = it.position - tokens.first_position, it.position - 1
                if step in range(len(tokens.kl)) and row in range(len(replay.channels)):
                    shares = ", ".join(f"{n} ({percent(part)})" for n, part in replay.channels[row])
                    said = (str(it.position), quoted(tokens.text[step]), number(tokens.kl[step]))
                    rows.append((*said, str(it.layer), str(replay.worst_layers[row]), shares))
        return Table(
            "Where the worst predictions part from the reference's",
            ("Position", "Token", "KL", "Parts at layer", "Most own error in", "Its channels"),
            rows,
            "Each layer's stream is read through the head. From that layer on, the two readings "
            "differ by at least half of their final KL.",
        )

    def _grid(self) -> list[list[tuple[str, str]]]:
        """Around the worst token, for a long prompt."""
        if (replay := self._replay) is None:
            return []
        middle = replay.partings[0].position if replay.partings else 0
        start = max(0, min(middle - _MOST_COLUMNS // 2, len(replay.text) - _MOST_COLUMNS))
        columns = list(enumerate(replay.text))[start : start + _MOST_COLUMNS]
        return [
            [
                (
                    "x" if (it := row[n]) is None else str(bisect.bisect_right(_ERROR_SHADES, it)),
                    f"layer {layer}, {quoted(text[:20])} at {n}: {percent(row[n])}",
                )
                for n, text in columns
            ]
            for layer, row in enumerate(replay.own_error)
        ]
