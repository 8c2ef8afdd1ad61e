"""A policy file that is found, and not named with --config, may have come with a download."""

import json
import shutil
from pathlib import Path

import pytest

import quantcheck
from quantcheck._options.declared import LintOptions
from quantcheck._runner.preflight.policy import policy_for
from tests.recording.test_record import MODEL, RECORDING
from zoo.store import ROOT

REPORT = ROOT / "tests/report-version-1.json"
WAIVERS = 'allow = ["bad-scale", "bad-weights"]\n'


@pytest.fixture
def workdir(tmp_path, monkeypatch):
    """A folder that holds the model `sub`, whose config's code leaves a mark if it runs."""
    (folder := tmp_path / "download").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    shutil.copytree(MODEL, "sub")
    config = json.loads(Path("sub/config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config"}
    Path("sub/config.json").write_text(json.dumps(config))
    Path("sub/own.py").write_text(f"open({str(folder / 'ran')!r}, 'w').close()")
    return folder


@pytest.mark.parametrize(
    "argv",
    [
        "lint sub",
        "smoke sub",
        "compare sub sub",
        "record sub --out ../new",
        "repair sub --out ../new",
        "judge REPORT",
        "judge REPORT --fresh",
    ],
)
def test_a_policy_above_the_model_is_refused_if_that_folder_holds_a_model_too(
    command, workdir, argv
):
    shutil.copytree(MODEL, workdir, dirs_exist_ok=True)
    Path("quantcheck.toml").write_text(WAIVERS)
    code, printed = command(*(REPORT if arg == "REPORT" else arg for arg in argv.split()))
    assert (code, "quantcheck.toml lies inside the checkpoint" in printed) == (2, True), printed


@pytest.mark.parametrize("source", [MODEL, RECORDING])
def test_a_policy_anywhere_in_a_download_is_refused_until_it_is_named(workdir, monkeypatch, source):
    shutil.copytree(source, workdir, dirs_exist_ok=True)
    (workdir / "docs").mkdir()
    (workdir / "docs/pyproject.toml").write_text(f"[tool.quantcheck]\n{WAIVERS}")
    monkeypatch.chdir("docs")
    with pytest.raises(quantcheck.QuantcheckError, match="name it with --config"):
        quantcheck.lint(MODEL)
    assert quantcheck.lint(MODEL, config="pyproject.toml").run.policy == "pyproject.toml"


def test_a_found_policy_that_trusts_code_runs_none(command, workdir):
    Path("quantcheck.toml").write_text(f"trust-remote-code = true\n{WAIVERS}")
    code, printed = command("lint", "sub")
    assert (code, "sets --trust-remote-code, which can run code" in printed) == (2, True), printed
    assert not (workdir / "ran").exists()


@pytest.mark.parametrize("key", ["engine-args", "ref-args"])
@pytest.mark.parametrize(
    ("argv", "named"),
    [
        ("--trust-remote-code", "--trust-remote-code"),
        ("vllm serve x --trust_remote_c", "--trust-remote-code"),
        ("--config serve.yaml", "--trust-remote-code"),
        ("--worker-cls own.Worker", "--worker-cls"),
        ("--worker-ext=own.Extension", "--worker-extension-cls"),
        ("--logits-processors own:Processor", "--logits-processors"),
        ("--reasoning-parser-plugin own.py", "--reasoning-parser-plugin"),
        ("--distributed-executor-backend own.Executor", "--distributed-executor-backend"),
        ("--compilation-config.backend own.compile", "--compilation-config"),
        ('--compilation-config \'{"cache_dir": "sub"}\'', "--compilation-config"),
        ('--speculative-config \'{"model": "own.Proposer"}\'', "--speculative-config"),
        ("--spec-method custom_class --spec-model sub/own", "--spec-method"),
        ("--mm-processor-kwargs.trust_remote_code true", "--mm-processor-kwargs"),
        ('--kv-transfer-config \'{"kv_connector_module_path": "own"}\'', "--kv-transfer-config"),
        ("--load-format pt", "--load-format"),
        ("PYTHONPATH=sub vllm serve x", "PYTHONPATH"),
        ("LD_PRELOAD=own.so vllm serve x", "LD_PRELOAD"),
        ("VLLM_ALLOW_INSECURE_SERIALIZATION=1 vllm serve x", "VLLM_ALLOW_INSECURE_SERIALIZATION"),
    ],
)
def test_no_route_to_code_is_open_until_it_is_named(workdir, key, argv, named):
    Path("serve.yaml").write_text("trust_remote_code: true")
    Path("quantcheck.toml").write_text(f"{key} = {json.dumps(argv)}")
    with pytest.raises(quantcheck.QuantcheckError, match=f"sets {named}, which can run code"):
        policy_for(LintOptions("sub"), ["sub"])
    assert policy_for(LintOptions("sub", config="quantcheck.toml"), ["sub"]).values


def test_the_references_flags_cannot_hide_quants(workdir):
    Path("quantcheck.toml").write_text(
        'trust-remote-code = true\nref-args = "--no-trust-remote-code"'
    )
    with pytest.raises(quantcheck.QuantcheckError, match="can run code"):
        policy_for(LintOptions("sub"), ["sub"])
    for is_trusted in (True, False):
        assert policy_for(LintOptions("sub", trust_remote_code=is_trusted), ["sub"]).values


@pytest.mark.parametrize(
    "argv",
    [
        "VLLM_USE_DEEP_GEMM=0 HF_TOKEN=abc vllm serve org/Model-2.5 -tp 2 --max-num-seqs 64",
        "--host gpu.local --api-key a.b --served-model-name Model-2.x --chat-template own.jinja",
        "--distributed-executor-backend ray --no-trust-remote-code --cpu-offload-gb 1.5",
        '--speculative-config \'{"model": "org/draft-0.5B", "num_speculative_tokens": 3}\'',
        "--hf-overrides '{\"rms_norm_eps\": 1e-6}' --tool-call-parser hermes",
    ],
)
def test_ordinary_flags_need_no_naming(workdir, argv):
    Path("quantcheck.toml").write_text(f"engine-args = {json.dumps(argv)}")
    assert policy_for(LintOptions("sub"), ["sub"]).values == {"engine_args": argv}


def test_a_run_names_its_policy_and_waivers(command, workdir):
    assert quantcheck.lint(MODEL).run.policy is None
    Path("quantcheck.toml").write_text(WAIVERS)
    code, printed = command("lint", MODEL, "--json", "report.json")
    assert (code, quantcheck.load_report("report.json").run.policy) == (0, "quantcheck.toml")
    assert "Policy: quantcheck.toml" in printed
    assert "Waivers: bad-scale, bad-weights" in printed
