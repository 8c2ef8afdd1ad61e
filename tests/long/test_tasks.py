"""`--tasks` in vLLM on a trained model, held to lm-eval's own vLLM backend."""

import json
import os
import subprocess
import sys

import pytest

from quantcheck._runner.process import engine_environment
from zoo import store, tasks

EXTENSION = "quantcheck._engines.vllm.extension.WorkerExtension"


def test_scores_equal_those_of_lm_evals_vllm_backend(run, small, tmp_path):
    files = ",".join(map(str, tasks.for_model(store.reference(), tmp_path, 40)))
    report = run(small["w4a16"], "--tasks", files)
    settings = {"enforce_eager": True, "max_model_len": 256, "kv_cache_memory_bytes": 2**28}
    # The extension brings the kernels that this processor lacks.
    settings |= {"worker_extension_cls": EXTENSION, "enable_prefix_caching": False}
    env = engine_environment() | {"TORCH_COMPILE_DISABLE": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    if report["run"]["device"].startswith("CPU"):
        # lm-eval asks for the version of `vllm`, and the CPU build has another name.
        (alias := tmp_path / "path/vllm-0.dist-info").mkdir(parents=True)
        (alias / "METADATA").write_text(f"Name: vllm\nVersion: {report['run']['version']}+cpu\n")
        env["PYTHONPATH"] = str(alias.parent)
    for side, model in (("reference", store.reference()), ("quantized", small["w4a16"])):
        command = [sys.executable, "-m", "lm_eval", "--model", "vllm", "--tasks", files]
        command += ["--model_args", json.dumps({"pretrained": os.fspath(model)} | settings)]
        subprocess.run(
            [*command, "--batch_size", "auto", "-o", tmp_path / side], env=env, check=True
        )
        theirs = json.loads(next((tmp_path / side).rglob("results*.json")).read_text())["results"]
        ours = {(row["name"], row["metric"]): row[side] for row in report["tasks"]}
        print(side, ours, theirs)
        assert len(ours) == 3
        assert ours == pytest.approx({key: theirs[key[0]][f"{key[1]},none"] for key in ours})
