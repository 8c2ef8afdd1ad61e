"""The example notebook, run in a kernel."""

import nbformat
from nbclient import NotebookClient

import quantcheck
from tests.report.reports import FIGURES
from zoo.store import ROOT


class _Client(NotebookClient):
    """A client that also keeps each text that an output had before it was updated."""

    def process_message(self, message, cell, index):
        if message["msg_type"] == "update_display_data":
            cell.metadata.setdefault("updates", []).append(message["content"]["data"]["text/plain"])
        return super().process_message(message, cell, index)


def run(out, *lines):
    """Execute the notebook, with these lines added to its parameters cell."""
    notebook = nbformat.read(ROOT / "examples/exploring.ipynb", as_version=4)
    (parameters,) = (
        cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", [])
    )
    parameters.source = "\n".join([parameters.source, f"OUT = {str(out)!r}", *lines])
    _Client(notebook, resources={"metadata": {"path": ROOT / "examples"}}).execute()
    nbformat.write(notebook, out / "ran.ipynb")
    return notebook


def check(notebook, out):
    shown = [
        output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])
    ]
    assert sum("application/vnd.plotly.v1+json" in data for data in shown) == len(FIGURES) + 2
    (comparing,) = (cell for cell in notebook.cells if "quantcheck.compare(" in cell.source)
    assert [output.output_type for output in comparing.outputs].count("display_data") == 1
    assert "quantized: " in "".join(comparing.metadata["updates"])
    pages = "".join(data.get("text/html", "") for data in shown)
    for expected in ('<header class="pass">', '<header class="fail">', "Layer 7", "side by side"):
        assert expected in pages
    assert "Why is the sea salt?" in pages
    repaired = quantcheck.load_report(out / "report.json")
    assert repaired.repair.groups > 0
    assert repaired.logits.kl_mean <= repaired.run.max_kl
    assert str(out) not in (out / "card.md").read_text()
