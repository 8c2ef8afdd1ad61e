"""`demo --self-test`: from the wheel on the newest vLLM, and with a hook broken."""

import getpass
import socket
import subprocess

import pytest

from quantcheck._checkpoint.files import read_checkpoint
from quantcheck._checkpoint.locate import locate
from quantcheck._commands.planted import planted_copy
from quantcheck._commands.self_test import cases, models
from quantcheck._engines.discovery import find_hardware
from quantcheck._options.flags import EngineFlags
from tests import installing
from zoo import releases, warm
from zoo.command import quantcheck


@pytest.mark.integration
def test_it_passes_from_the_wheel_on_the_newest_vllm_with_no_download(tmp_path):
    venv = installing.install(installing.build(tmp_path)["wheel"], tmp_path)
    release = releases.RELEASES[0 if find_hardware().gpu_bytes else -1]
    env = releases.environment(release) | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    argv = [venv / "bin/python", "-m", "zoo.warm", "demo", "--self-test"]
    done = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = (tmp_path / "quantcheck-self-test.md").read_text()
    assert report.count("as planted") == len(cases.CASES)
    assert f"vllm {release}" in report.replace("`", "")


def test_it_fails_when_a_hook_is_broken_and_its_report_is_safe_to_share(
    engine_here, monkeypatch, tmp_path
):
    # A replay that no longer overwrites each layer's output.
    monkeypatch.setattr("quantcheck._hooks.residual.LayerState.write", lambda *_: None)
    monkeypatch.setattr("quantcheck._commands.self_test.run.CASES", cases.CASES[1:2])
    argv = ["demo", "--self-test", "--engine", "transformers", "--markdown", tmp_path / "it.md"]
    done = warm.in_this_process(list(map(str, argv)))
    report = (tmp_path / "it.md").read_text()
    assert (done.returncode, "MISS: skipped layers" in report) == (1, True), done.stdout
    assert "a change planted in other layers" in " ".join(done.stdout.split())
    assert "/" not in report
    assert not {getpass.getuser(), socket.gethostname()} & {*report.split()}


@pytest.mark.parametrize("ranks", [3, 8])
def test_its_models_can_be_split_over_any_ranks(tmp_path, ranks):
    for case in (cases.CASES[0], cases.CASES[3]):
        flags, folder = EngineFlags(tensor_parallel_size=ranks), tmp_path / case.scheme
        model = models.write_model(folder / "reference", flags, has_experts=case.has_experts)
        copy = planted_copy(read_checkpoint(locate(str(model))), folder / "copy", case.scheme, {})
        report = quantcheck("lint", copy, "-tp", ranks, runner=warm.in_this_process)
        assert report["verdict"] == "pass", report["stdout"]


def test_its_options_are_refused_without_it(command):
    code, printed = command("demo", "-tp", "2")
    assert (code, "--tensor-parallel-size is for `quantcheck demo --self-test`" in printed) == (
        2,
        True,
    )
