"""The compiled check in real vLLM. On a CPU, Inductor needs a C++ compiler."""

import os

import pytest

from zoo.command import skipped, statuses

pytestmark = pytest.mark.integration


def test_the_compiled_pass_agrees_with_eager_mode(run, tiny_model, tmp_path):
    caches = {"VLLM_CACHE_ROOT": str(tmp_path), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    # Or Inductor would compile a trial program for each vector extension.
    caches["TORCHINDUCTOR_VEC_ISA_OK"] = "1"
    model = tiny_model()
    report = run(model, "--", "--no-enforce-eager", reference=model, env=os.environ | caches)
    assert (statuses(report)["compiled"], skipped(report)) == ("ran", []), report["stdout"]
    assert report["verdict"] == "pass", report["stdout"]
    kernels = [path for path in tmp_path.rglob("*") if path.suffix in (".so", ".cubin")]
    assert kernels, "Inductor compiled nothing"
