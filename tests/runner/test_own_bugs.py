"""An error in quantcheck's own code is never the checkpoint's, and never passes unseen."""

import errno
import json
import os
import pkgutil
import subprocess
import sys
from unittest.mock import Mock

import pytest

from quantcheck._errors import UnmeasurableError
from quantcheck._hooks.rpc import HOOKS
from tests.recording.test_record import MODEL
from zoo import short, warm
from zoo.command import finding, skipped

BROKEN_PASS = """
import sys
if "quantcheck._runner.child" in sys.orig_argv:
    from quantcheck._checks import planning
    planning.offsets = lambda lengths: {}["layers.0.weight_scale"]
"""


def test_an_error_in_a_pass_exits_with_2_and_says_whose_it_is(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BROKEN_PASS)
    flags = ["--engine", "transformers", "--json", tmp_path / "report.json", *short.flags(tmp_path)]
    done = subprocess.run(
        [sys.executable, "-m", "quantcheck", "smoke", *map(str, [MODEL, *flags])],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "This is a bug in quantcheck" in done.stderr) == (2, True), done.stderr
    assert "Traceback" not in done.stderr
    assert not (tmp_path / "report.json").exists()


def divide_by_zero(*_, size: float = 0, **__):
    return 1 / 0


@pytest.mark.parametrize(
    "name",
    [
        "quantcheck._checks.layers.capture.jitter",
        "quantcheck._checks.self_check.capture.try_state",
        "quantcheck._hooks.structure.ModelStructure.renamed_to_match",
        "quantcheck._checks.layers.capture.plain_kl",
        "quantcheck._checks.layers.capture.token_channels",
    ],
)
def test_an_error_in_a_step_that_has_no_check_of_its_own_is_inconclusive(
    compare_here, monkeypatch, name
):
    # Resolving the name imports its module, which registers its hooks.
    pkgutil.resolve_name(name)
    if (hook := ":".join(name.rsplit(".", 1))) in HOOKS:
        monkeypatch.setitem(HOOKS, hook, divide_by_zero)
    else:
        monkeypatch.setattr(name, divide_by_zero)
    report = compare_here(MODEL, MODEL, no_cache=True)
    assert (report["verdict"], report["exit_code"]) == ("inconclusive", 2)
    assert "a bug in quantcheck (ZeroDivisionError" in json.dumps(skipped(report))
    assert report["logits"]["kl_mean"] < 1e-6


def test_an_error_inside_a_hook_is_named_as_a_bug(compare_here, monkeypatch):
    monkeypatch.setattr("quantcheck._hooks.hooked_pass.HookedPass.store", lambda *_: [][0])
    report = compare_here(MODEL, MODEL, no_cache=True)
    reasons = {check["name"]: check["reason"] for check in skipped(report)}
    assert reasons["layers"].startswith("a bug in quantcheck (IndexError")


def test_a_trace_that_cannot_be_made_is_a_note(compare_here, monkeypatch):
    def decline(*_):
        raise UnmeasurableError("the model has no such part")

    monkeypatch.setattr("quantcheck._checks.layers.capture.plain_kl", decline)
    report = compare_here(MODEL, MODEL)
    assert skipped(report) == []
    assert "the model has no such part" in finding(report, "not-checked")["message"]


def test_a_torch_that_does_not_start_is_not_called_our_bug(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nif 'quantcheck._runner.child' in sys.orig_argv: sys.modules['torch'] = None"
    )
    command = [sys.executable, "-m", "quantcheck", "smoke", str(MODEL), "--preset", "quick"]
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (done.returncode, "torch is installed but does not start" in done.stderr) == (2, True)


@pytest.mark.parametrize("error", [KeyError("x"), EOFError("x"), BrokenPipeError(errno.EPIPE, "x")])
def test_no_error_in_the_command_exits_with_a_broken_models_code(monkeypatch, error):
    monkeypatch.setattr("quantcheck.lint", Mock(side_effect=error))
    done = warm.in_this_process(["lint", str(MODEL)])
    assert (done.returncode, type(error).__name__ in done.stderr) == (2, True), done.stderr
