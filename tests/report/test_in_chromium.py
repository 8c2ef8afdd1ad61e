import pytest

from quantcheck import side_by_side
from tests.report import browser, reports
from tests.report.reports import FIGURES, opened

pytestmark = pytest.mark.integration
SHOWN = "<b>x</b>$a$"
# Elements that only the hostile text would make.
INJECTED = "img, a, main b:text-is('x'), svg tspan[style*='bold']"


@pytest.fixture(scope="module")
def chromium():
    with browser.chromium() as started:
        yield started


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    return opened(reports.hostile(), tmp_path_factory.mktemp("hostile") / "report.json")


def tooltip_of(page, name):
    """Hover over a figure, and return its tooltip's text."""
    page.locator(f"#{name} .nsewdrag").hover(force=True)
    page.locator(f"#{name} .hoverlayer text").first.wait_for()
    return page.locator(f"#{name} .hoverlayer").text_content()


def test_the_page_works_offline_and_hostile_text_stays_text(chromium, hostile, tmp_path):
    hostile.save_html(tmp_path / "report.html")
    with browser.visiting(chromium, tmp_path / "report.html") as visit:
        page = visit.page
        assert page.locator("main").inner_text().startswith(f"FAIL {SHOWN}</script>")
        for name in FIGURES:
            page.locator(f"#{name} .cartesianlayer :is(.trace, image)").first.wait_for(
                state="attached"
            )
        assert SHOWN in page.locator("#modules .ytick text").first.text_content()
        assert SHOWN in tooltip_of(page, "modules")
        page.locator("#heatmap .updatemenu-button", has_text="drift").click()
        page.locator("#heatmap .colorbar", has_text="drift").wait_for()
        assert SHOWN in tooltip_of(page, "heatmap")

        token = page.locator(".tokens span").first
        token.hover()
        tip = token.evaluate("span => getComputedStyle(span, '::after').content")
        assert f"reference: ‘{SHOWN}" in tip
        assert f"quantized: ‘{SHOWN}" in tip
        page.locator("summary", has_text="Every layer").click()
        assert page.locator("details[open] tbody tr").count() == 33

        assert page.locator(INJECTED).count() == 0
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert (visit.problems, visit.requests) == ([], [])


def test_the_side_by_side_page_does_too(chromium, hostile, tmp_path):
    side_by_side(hostile, reports.EXAMPLE, reports.VERSION_1).save_html(tmp_path / "all.html")
    with browser.visiting(chromium, tmp_path / "all.html") as visit:
        names = visit.page.locator("#layers .legendtext")
        names.first.wait_for()
        assert "www.host.invalid" in "".join(visit.page.locator("h2").all_text_contents())
        assert names.count() == 3
        assert visit.page.locator(INJECTED).count() == 0
    assert (visit.problems, visit.requests) == ([], [])


def test_what_a_notebook_shows_needs_no_script_and_no_policy(chromium, hostile, tmp_path):
    shown = [hostile, hostile.token_view(), hostile.layer(7), side_by_side(hostile, hostile)]
    shown += [hostile.generations, hostile.modules.head(), hostile.tokens.head()]
    body = "".join(f"<section>{view._repr_html_()}</section>" for view in shown)
    (tmp_path / "cells.html").write_text(
        f"<!doctype html><meta charset=utf-8><main>{body}", "utf-8"
    )
    with browser.visiting(chromium, tmp_path / "cells.html") as visit:
        cells = visit.page.locator("main > section").all_text_contents()
        assert [SHOWN in cell for cell in cells] == [True] * len(shown)
        assert visit.page.locator(f"script, {INJECTED}").count() == 0
    assert (visit.problems, visit.requests) == ([], [])
