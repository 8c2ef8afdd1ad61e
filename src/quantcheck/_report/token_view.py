"""What `Report.token_view` returns."""

from quantcheck._report import pages
from quantcheck._report.console import plain_text, rich_tables
from quantcheck._report.passages import ShadedText


class TokenView:
    """The scored text, shaded by KL, with both models' top choices."""

    def __init__(self, shaded: ShadedText) -> None:
        self._shaded = shaded

    def _repr_html_(self) -> str:
        return pages.render("tokens", shaded=self._shaded)

    def __repr__(self) -> str:
        headings = [passage.heading for passage in self._shaded.passages]
        return plain_text(
            rich_tables([self._shaded.worst_tokens], headings or ["This report holds no tokens."])
        )
