"""Pages in headless Chromium."""

import shutil
from contextlib import contextmanager
from dataclasses import dataclass, field

from playwright.sync_api import Page, sync_playwright


@dataclass
class Visit:
    page: Page
    # Console errors and warnings, uncaught exceptions and dialogs.
    problems: list[str] = field(default_factory=list)
    # Every address asked for, other than the page's own.
    requests: list[str] = field(default_factory=list)


@contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        raise RuntimeError("Install Chromium: the HTML report is tested in it.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@contextmanager
def visiting(browser, path, width=1100, height=900):
    """Open a page offline, so that a request is recorded and goes nowhere."""
    with browser.new_context(offline=True, viewport={"width": width, "height": height}) as context:
        visit, address = Visit(context.new_page()), path.as_uri()

        def on_console(message):
            if message.type in ("error", "warning"):
                visit.problems.append(message.text)

        def on_dialog(dialog):
            visit.problems.append(f"dialog: {dialog.message}")
            dialog.dismiss()

        def on_request(request):
            if request.url != address and not request.url.startswith(("data:", "blob:")):
                visit.requests.append(request.url)

        visit.page.on("console", on_console)
        visit.page.on("dialog", on_dialog)
        visit.page.on("request", on_request)
        visit.page.on("pageerror", lambda error: visit.problems.append(str(error)))
        visit.page.goto(address)
        yield visit
