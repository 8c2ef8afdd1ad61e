"""What `quantcheck.side_by_side` returns."""

import os
from typing import TYPE_CHECKING

from rich.console import Console, ConsoleOptions, RenderResult

from quantcheck._outputs import write_output
from quantcheck._report import candidates, frames, pages
from quantcheck._report.console import plain_text, rich_tables
from quantcheck._schema.report import Results

if TYPE_CHECKING:
    import pandas as pd
    import plotly.graph_objects as go


class SideBySide:
    """Several candidates: size, KL paired by prompt against the first, and error by layer."""

    def __init__(self, reports: list[Results]) -> None:
        self._candidates = candidates.as_candidates(reports)

    @property
    def table(self) -> "pd.DataFrame":
        """A row for each candidate."""
        return frames.candidates(self._candidates)

    def figure(self, name: str = "layers") -> "go.Figure":
        """A Plotly figure: `layers` or `size`."""
        from quantcheck._report.candidate_plots import candidates_figure

        return candidates_figure(self._candidates, name)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one page that works offline."""
        write_output(path, pages.candidates_page(self._candidates))

    def save_markdown(self, path: str | os.PathLike[str]) -> None:
        """Write a summary for a pull request or a model card."""
        write_output(path, candidates.candidates_markdown(self._candidates))

    def __repr__(self) -> str:
        return plain_text(self)

    def _repr_html_(self) -> str:
        return pages.render("candidates", candidates=self._candidates, in_notebook=True)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        tables = [
            candidates.overview(self._candidates),
            candidates.own_errors(self._candidates),
            candidates.coverage(self._candidates),
        ]
        yield rich_tables(tables)
