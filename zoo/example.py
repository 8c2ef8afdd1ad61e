"""Check a small real model in int4 with one wrong scale. Write its report and a screenshot."""

import argparse
import io
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

import quantcheck
from tests.report import browser
from zoo import store
from zoo.editing import Copy

REPORT = store.ROOT / "reports/example.json"
SCREENSHOT = store.ROOT / "docs/images/report.png"
BROKEN_MODULE, FACTOR = "model.layers.7.mlp.down_proj", 4
_QUANTIZED = "out/model-w4a16"


def measure(scratch):
    copy = Copy(store.quantized("w4a16")["w4a16"])
    copy.multiply(BROKEN_MODULE, FACTOR)
    copy.save(scratch / _QUANTIZED)
    # Relative paths, so that the report holds none of this machine's.
    argv = ["compare", store.MODEL, _QUANTIZED, "--preset", "quick", "--json", REPORT.name]
    done = subprocess.run([sys.executable, "-m", "quantcheck", *argv], cwd=scratch)
    if done.returncode != 1:
        sys.exit(f"The broken checkpoint should exit with 1, not {done.returncode}.")
    shutil.copyfile(scratch / REPORT.name, REPORT)


def take_screenshot(page_path):
    """Save the HTML report as an image, from its top to the foot of the first figure."""
    with browser.chromium() as chromium, browser.visiting(chromium, page_path, 1000) as visit:
        box = visit.page.locator("#layers").bounding_box()
        clip = {"x": 0, "y": 0, "width": 1000, "height": box["y"] + box["height"] + 8}
        image = Image.open(io.BytesIO(visit.page.screenshot(clip=clip, full_page=True)))
    image.quantize(256, Image.Quantize.FASTOCTREE).save(SCREENSHOT, optimize=True)


def main():
    parser = argparse.ArgumentParser(prog="scripts/example", description=__doc__)
    parser.add_argument("--render", action="store_true", help="keep the JSON, and run no model")
    only_render = parser.parse_args().render
    with tempfile.TemporaryDirectory() as folder:
        if not only_render:
            measure(Path(folder))
        report = quantcheck.load_report(REPORT)
        report.save_markdown(REPORT.with_suffix(".md"))
        report.save_html(page_path := Path(folder, "example.html"))
        take_screenshot(page_path)


if __name__ == "__main__":
    main()
