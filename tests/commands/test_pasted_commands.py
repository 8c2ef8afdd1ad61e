"""What a pasted `vllm serve` command asks for is what is run, and its secrets reach no output."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import quantcheck
from quantcheck import QuantcheckError
from tests.hub_cache import add_revision
from zoo import short, tiny
from zoo.command import defects, finding, skipped

REPO, SECRET = "org/model", "zq7Wm2xKp9Lr"
SECRETS = [
    *("--api-key", SECRET, "--otlp-traces-endpoint", f"https://me:{SECRET}@traces.invalid"),
    *("--kv-transfer-config", json.dumps({"kv_connector_extra_config": {"password": SECRET}})),
]


def output_flags(folder):
    return [
        arg for name in ("html", "markdown", "model-card") for arg in (f"--{name}", folder / name)
    ]


def leaks(*folders):
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return [path for path in files if SECRET.encode() in path.read_bytes()]


def test_vllm_runs_the_revision_without_its_adapter_and_overrides_are_blamed(
    run, tiny_model, changed, tmp_path, cache
):
    hub, bare = tmp_path / "hub", changed(tiny_model(), lambda c: c.left_out.append("tokenizer*"))
    add_revision(hub, REPO, "main", tiny_model())
    commit = add_revision(hub, REPO, "v2", bare)
    line = [
        *(f"HF_TOKEN={SECRET}", "HF_HUB_OFFLINE=1", "vllm", "serve", REPO, "--download-dir", hub),
        *("--revision", "v2", "--tokenizer-revision", "main", "--hf-overrides.rms_norm_eps", "0.5"),
        *("--enable-lora", "--lora-modules", f"a={tmp_path}", *SECRETS),
    ]
    report = run(REPO, *tiny.ANY_LOSS, *output_flags(tmp_path), "--", *line, reference=tiny_model())
    assert report["run"]["quantized"]["revision"] == commit
    assert report["logits"]["kl_mean"] > 0
    assert "lora" in [check["name"] for check in skipped(report)]
    assert "einsum" not in json.dumps(report)
    assert finding(report, "config-drift")["evidence"]["flag"] == "--hf-overrides"
    assert {defect["evidence"]["blame"] for defect in defects(report)} == {"flags"}
    assert "config.json" not in report["stdout"]
    assert SECRET not in json.dumps(report)
    assert leaks(tmp_path, cache) == []


def test_the_engine_gets_the_variables_and_its_complaint_keeps_their_secret(tiny_model, cache):
    # Python reads this one as it starts, and quotes a value that it can't use.
    pasted = f"PYTHONIOENCODING={SECRET} vllm serve x"
    report = quantcheck.smoke(tiny_model(), engine_args=pasted, **short.KEYWORDS)
    logs = "".join(path.read_text() for path in cache.glob("logs/*.log"))
    assert "unknown encoding: ***" in logs
    assert report.verdict == "inconclusive"
    assert SECRET not in json.dumps(report.to_dict())
    assert leaks(cache) == []


def test_a_recording_holds_the_revision_and_tokenizer_that_were_run_and_no_secret(
    engine_here, tiny_model, changed, tmp_path
):
    hub, bare = tmp_path / "hub", changed(tiny_model(), lambda c: c.left_out.append("tokenizer*"))
    commit = add_revision(hub, REPO, "v2", bare)
    line = f"HF_HUB_OFFLINE=1 vllm serve x --download-dir {hub} --revision v2 --hf-token {SECRET}"
    keywords = short.KEYWORDS | {"engine": "transformers"}
    pasted = f"{line} --tokenizer {tiny_model()}"
    report = quantcheck.record(REPO, out=tmp_path / "recording", engine_args=pasted, **keywords)
    assert report.run.reference.revision == commit
    assert (tmp_path / "recording/reference/tokenizer.json").exists()
    assert leaks(tmp_path) == []


def test_repair_copies_the_revision_that_was_asked_for(engine_here, tiny_model, tmp_path):
    marked = shutil.copytree(tiny_model(), tmp_path / "marked")
    (marked / "README.md").write_text("The second revision.")
    add_revision(tmp_path / "hub", REPO, "v2", marked)
    line = f"HF_HUB_OFFLINE=1 --download-dir {tmp_path}/hub --revision v2 --hf-token {SECRET}"
    keywords = short.KEYWORDS | {"engine": "transformers", "json": tmp_path / "report.json"}
    report = quantcheck.repair(REPO, out=tmp_path / "out", engine_args=line, **keywords)
    assert (tmp_path / "out/README.md").read_text() == "The second revision."
    assert "--revision" not in report.run.quantized.flags
    assert leaks(tmp_path) == []


def test_lint_writes_no_secret_from_a_command_or_from_vllms_config(command, tiny_model, tmp_path):
    (outputs := tmp_path / "outputs").mkdir()
    (config := tmp_path / "serve.yaml").write_text(f"model-loader-extra-config: {{key: {SECRET}}}")
    line = [f"HF_TOKEN={SECRET}", "vllm", "serve", f"s3://me:{SECRET}@x", "--config", config]
    written = [*output_flags(outputs), "--json", outputs / "json"]
    code, printed = command("lint", tiny_model(), *written, "--", *line, *SECRETS)
    assert (code, len(list(outputs.iterdir()))) == (0, 4)
    assert SECRET not in printed
    assert leaks(outputs) == []
    assert "HF_TOKEN=***" in (outputs / "json").read_text()


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["lint", f"https://me:{SECRET}@host.invalid/v1"], "is a URL"),
        (["smoke", f"me:{SECRET}@host.invalid:8000"], "is a URL"),
        (["compare", f"https://host.invalid/v1?key={SECRET}", "MODEL"], "is a URL"),
        (["smoke", "MODEL", f"HF_TOKEN={SECRET}", "vllm", "serve"], "after `--`"),
        (["smoke", "MODEL", "--", "--tokenizer", f"s3://me:{SECRET}@x"], "--tokenizer: s3://***@x"),
        (["smoke", "MODEL", "--", "--hf-overrides", f"{{key: {SECRET}}}"], "needs a JSON object"),
        (
            ["smoke", "MODEL", "--", f"HF_ENDPOINT=https://{SECRET}.invalid"],
            "HF_ENDPOINT must hold",
        ),
        (["lint", "MODEL", "--", "--config", f"https://me:{SECRET}@x/a.yaml"], "Can't read"),
        (["smoke", "MODEL", "--", "--runner", "pooling"], "--runner pooling"),
        (["smoke", "MODEL", "--engine", "transformers", "--", "VLLM_MLA_DISABLE=1"], "needs vLLM"),
        (["compare", "MODEL", "MODEL", "--ref-args=--enable-lora"], "with --enable-lora"),
    ],
)
def test_a_refusal_names_its_cause_and_no_secret(command, tiny_model, argv, message):
    code, printed = command(*(tiny_model() if arg == "MODEL" else arg for arg in argv))
    assert (code, message in printed, SECRET in printed) == (2, True, False), printed


def test_explore_refuses_what_it_has_no_verdict_to_report(command, tiny_model):
    with pytest.raises(QuantcheckError, match="with --lora-modules"):
        quantcheck.explore(tiny_model(), tiny_model(), engine_args="--lora-modules a=b")


def test_a_failing_test_prints_no_secret_among_its_arguments(command, tmp_path):
    Path(tmp_path, "test_gate.py").write_text(
        "import os, quantcheck\n"
        "def test_gate():\n"
        "    quantcheck.lint('.', engine_args='--api-key ' + os.environ['KEY'] + ' -tp8')\n"
    )
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "--tb=long", "--showlocals", "--junitxml=junit.xml"],
        cwd=tmp_path,
        env=os.environ | {"KEY": SECRET},
        capture_output=True,
        text=True,
    )
    assert "Write -tp 8" in (tmp_path / "junit.xml").read_text()
    assert SECRET not in done.stdout
    assert leaks(tmp_path) == []
