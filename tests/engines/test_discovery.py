"""Which devices and which vLLM a run counts on."""

import os

import pytest

from quantcheck._engines import discovery


@pytest.fixture
def host_with_two_gpus(tmp_path, monkeypatch):
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'A, 1024'\necho 'B, 2048'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(discovery, "_ACCELERATORS", {str(tool): ("CUDA_VISIBLE_DEVICES",)})


@pytest.mark.parametrize(
    ("visible", "gibibytes"),
    [("", []), ("-1", []), ("none", []), ("1", [2]), ("0, 1", [1, 2]), ("1,-1,0", [2])],
)
def test_hidden_gpus_leave_main_memory_to_plan_with(
    host_with_two_gpus, monkeypatch, visible, gibibytes
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setenv("QUANTCHECK_MEMORY_GB", "1")
    hardware = discovery.find_hardware()
    assert [size // 2**30 for size in hardware.gpu_bytes] == gibibytes
    assert hardware.main_bytes == 10**9


@pytest.mark.parametrize("version", ["0.31.2", "0.37.0", "dev"])
def test_a_vllm_outside_the_tested_range_gets_a_notice(version):
    assert discovery.untested_vllm_notices(version) == [
        f"quantcheck was written for vLLM 0.32 to 0.36, and this is {version}."
    ]


@pytest.mark.parametrize("version", ["0.32.0", "0.36.1+cpu"])
def test_a_vllm_in_the_tested_range_gets_none(version):
    assert discovery.untested_vllm_notices(version) == []
