"""A user's project: its models, its server, and pytest run on it."""

import os
import re
import subprocess
import sys
import textwrap
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from xml.etree import ElementTree

import numpy as np
from safetensors.numpy import save_file

from zoo.store import ROOT


@dataclass
class Case:
    outcome: str
    message: str
    properties: dict


def run_pytest(folder, tests, *argv, python=None):
    """Run pytest. Gives its output and JUnit cases. Another `python` finds its own plugins."""
    (folder / "test_models.py").write_text(textwrap.dedent(tests))
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    if python is None:
        env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        argv = ("-p", "quantcheck._pytest_plugin", *argv)
    argv = (f"--basetemp={folder / '.scratch'}", "--junitxml=junit.xml", *argv)
    command = [python or sys.executable, "-m", "pytest", *argv]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stdout + done.stderr
    cases = ElementTree.parse(folder / "junit.xml").iter("testcase")
    return done.stdout, {case.get("name"): _case(case) for case in cases}


def make_models(folder, *candidates):
    """A reference, and candidates whose weights are cut short, which needs no engine to see."""
    for name in ("org/model", *candidates):
        (folder / name).mkdir(parents=True)
        (folder / name / "config.json").write_text('{"model_type": "llama"}')
        (folder / name / "model.safetensors").write_bytes(b"short")
    save_file({"lm_head.weight": np.ones((2, 2), "f4")}, folder / "org/model/model.safetensors")


@contextmanager
def serving():
    """The URL of a server that answers well, except under /busy."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(b'{"data": [{"id": "model"}]}')

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.reply(b'{"choices": [{"message": {"content": "A fine answer."}}]}')

        def reply(self, body):
            self.send_response(503 if "busy" in self.path else 200)
            self.send_header("Retry-After", "0")
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def examples(page, language):
    """A page's code blocks in one language."""
    text = (ROOT / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def _case(case):
    properties = {element.get("name"): element.get("value") for element in case.iter("property")}
    for element in case:
        if element.tag in ("failure", "error", "skipped"):
            return Case(element.tag, element.text or "", properties)
    return Case("passed", "", properties)
