"""What `Report.prompt` and `Explorer.prompt` return."""

from typing import TYPE_CHECKING

from quantcheck._errors import QuantcheckError
from quantcheck._report import frames, pages, passages
from quantcheck._report.console import plain_text, rich_tables
from quantcheck._report.summary import SIDES
from quantcheck._report.tables import Table
from quantcheck._report.text import number, percent, quoted, shortened
from quantcheck._schema.report import Results

if TYPE_CHECKING:
    import pandas as pd
    import plotly.graph_objects as go

_ERROR_SHADES = (0.05, 0.1, 0.2, 0.4, 0.8)
_MAX_COLUMNS = 160
_NO_LAYERS = "This prompt has no errors by layer. `quantcheck.explore` gives them for any prompt."


class PromptView:
    """One prompt: both answers, KL by token, and error by layer and token."""

    def __init__(self, results: Results, index: int) -> None:
        self._index = index
        self._generations = [
            generation for generation in results.generations if generation.prompt == index
        ]
        self._tokens = next((tokens for tokens in results.tokens if tokens.prompt == index), None)
        self._replay = next(
            (replay for replay in (*results.traces, *results.replays) if replay.prompt == index),
            None,
        )
        self._results = results.model_copy(
            update={
                "tokens": [self._tokens] if self._tokens else [],
                "replays": [self._replay] if self._replay else [],
            }
        )

    @property
    def kl(self) -> float | None:
        """The mean KL over the prompt's scored tokens."""
        return self._results.prompts[self._index].kl_mean

    @property
    def answers(self) -> dict[str, str]:
        """The greedy answers, under `reference` and `quantized`."""
        return {
            side: answer.text
            for generation in self._generations
            if not generation.sampled
            for side in SIDES
            if (answer := getattr(generation, side))
        }

    @property
    def parts_at(self) -> int | None:
        """The layer at which the worst token's prediction diverges from the reference's."""
        return self._replay.partings[0].layer if self._replay and self._replay.partings else None

    @property
    def tokens(self) -> "pd.DataFrame":
        """The prompt's rows of `Report.tokens`."""
        return frames.tokens(self._results)

    @property
    def errors(self) -> "pd.DataFrame":
        """A row for each layer and position: own error and drift."""
        return frames.token_errors(self._results.replays).drop(columns="prompt")

    def channels(self, position: int) -> "pd.DataFrame":
        """The layer with most own error at this position, and the channels that hold it."""
        replay = self._replay
        if replay is None or not replay.channels:
            raise QuantcheckError(_NO_LAYERS)
        if position not in range(len(replay.channels)):
            raise QuantcheckError(f"It has positions 0 to {len(replay.channels) - 1}.")
        layer = replay.worst_layers[position]
        rows = [(layer, channel, share) for channel, share in replay.channels[position]]
        return frames.frame(rows, {"layer": int, "channel": int, "share": float})

    def figure(self) -> "go.Figure":
        """A Plotly heat map of own error and drift, by layer and token."""
        from quantcheck._report.plots import report_figure

        return report_figure(self._results, "heatmap")

    def _repr_html_(self) -> str:
        return pages.render(
            "prompt",
            results=self._results,
            generations=self._generations,
            shaded=self._shaded_text(),
            logit_lens=self._logit_lens(),
            grid=self._error_grid(),
            edges=_ERROR_SHADES,
            no_layers=_NO_LAYERS,
        )

    def __repr__(self) -> str:
        prompt = self._results.prompts[self._index].text
        lines = [f"Prompt {self._index}: {shortened(prompt, 200)}"]
        lines += [f"{side}: {shortened(text, 400)}" for side, text in self.answers.items()]
        if self._tokens and self._tokens.kl:
            lines.append(f"Mean KL {number(self.kl)}")
        if self._replay is None:
            lines.append(_NO_LAYERS)
        tables = [shaded.worst_tokens] if (shaded := self._shaded_text()) else []
        return plain_text(rich_tables([*tables, self._logit_lens()], lines))

    def _shaded_text(self) -> passages.ShadedText | None:
        return passages.whole_passage(self._results, self._tokens) if self._tokens else None

    def _logit_lens(self) -> Table:
        """List the worst tokens, each with the layer at which its prediction diverges."""
        replay, tokens, rows = self._replay, self._tokens, []
        if replay and tokens:
            for divergence in replay.partings:
                step = divergence.position - tokens.first_position
                # A token is predicted at the position before it.
                source = divergence.position - 1
                if step in range(len(tokens.kl)) and source in range(len(replay.channels)):
                    channels = ", ".join(
                        f"{channel} ({percent(share)})"
                        for channel, share in replay.channels[source]
                    )
                    rows.append(
                        (
                            str(divergence.position),
                            quoted(tokens.text[step]),
                            number(tokens.kl[step]),
                            str(divergence.layer),
                            str(replay.worst_layers[source]),
                            channels,
                        )
                    )
        return Table(
            "Where the worst predictions diverge from the reference's",
            ("Position", "Token", "KL", "Diverges at layer", "Most own error in", "Its channels"),
            rows,
            "By the logit lens: each layer's residual stream is read through the lm_head. From "
            "that layer on, the two models' readings differ by at least half of their final KL.",
        )

    def _error_grid(self) -> list[list[tuple[str, str]]]:
        """Return own error's shade and tooltip by [layer][token], around the worst token."""
        if (replay := self._replay) is None:
            return []
        middle = replay.partings[0].position if replay.partings else 0
        start = max(0, min(middle - _MAX_COLUMNS // 2, len(replay.text) - _MAX_COLUMNS))
        columns = list(enumerate(replay.text))[start : start + _MAX_COLUMNS]
        return [
            [
                (
                    passages.shade_of(row[position], _ERROR_SHADES),
                    f"layer {layer}, {quoted(text[:20])} at {position}: {percent(row[position])}",
                )
                for position, text in columns
            ]
            for layer, row in enumerate(replay.own_error)
        ]
