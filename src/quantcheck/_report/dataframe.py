"""The DataFrame class that every table of a report has."""

from typing import Any

import pandas as pd


class NoMathJaxFrame(pd.DataFrame):  # type: ignore[misc]
    """A DataFrame in which a notebook does not typeset the text between two dollar signs."""

    @property
    def _constructor(self) -> type:
        return NoMathJaxFrame

    def _repr_html_(self) -> Any:
        with pd.option_context("display.html.use_mathjax", False):
            return super()._repr_html_()
