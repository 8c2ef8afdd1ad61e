"""Results in, text out.

pandas, plotly and jinja2 are slow to import, so the modules that need them are imported on use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from quantcheck._report import candidate_plots, frames, pages, plots, plotting

__all__ = ["candidate_plots", "frames", "pages", "plots", "plotting"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(name)
    return import_module(f"{__name__}.{name}")
