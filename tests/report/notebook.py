"""The example notebook, run in a kernel."""

import nbformat
from nbclient import NotebookClient

import quantcheck
from tests.report.reports import FIGURES
from zoo.store import ROOT


class _Client(NotebookClient):
    """It also keeps what an output said before it was rewritten."""

    def process_message(self, message, cell, index):
        if message["msg_type"] == "update_display_data":
            cell.metadata.setdefault("updates", []).append(message["content"]["data"]["text/plain"])
        return super().process_message(message, cell, index)


def run(out, *lines):
    notebook = nbformat.read(ROOT / "examples/exploring.ipynb", as_version=4)
    (parameters,) = (it for it in notebook.cells if "parameters" in it.metadata.get("tags", []))
    parameters.source = "\n".join([parameters.source, f"OUT = {str(out)!r}", *lines])
    _Client(notebook, resources={"metadata": {"path": ROOT / "examples"}}).execute()
    nbformat.write(notebook, out / "ran.ipynb")
    return notebook


def check(notebook, out):
    shown = [it.get("data", {}) for cell in notebook.cells for it in cell.get("outputs", [])]
    assert sum("application/vnd.plotly.v1+json" in it for it in shown) == len(FIGURES) + 2
    (comparing,) = (it for it in notebook.cells if "quantcheck.compare(" in it.source)
    assert [it.output_type for it in comparing.outputs].count("display_data") == 1
    assert "quantized: " in "".join(comparing.metadata["updates"])
    pages = "".join(it.get("text/html", "") for it in shown)
    for said in ('<header class="pass">', '<header class="fail">', "Layer 7", "side by side"):
        assert said in pages
    assert "Why is the sea salt?" in pages
    mended = quantcheck.load_report(out / "report.json")
    assert mended.repair.groups > 0
    assert mended.logits.kl_mean <= mended.run.max_kl
    assert str(out) not in (out / "card.md").read_text()
