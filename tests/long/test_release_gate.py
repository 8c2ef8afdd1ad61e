"""The manual's release test, in a new project with the wheel installed, in real vLLM."""

import shutil

import quantcheck
from tests import installing
from tests.pytest_plugin.project import examples, run_pytest
from zoo import store

MODULE = "model.layers.7.mlp.down_proj"


def test_a_healthy_model_passes_and_a_broken_one_fails_readably(small, changed, tmp_path):
    venv = installing.install(installing.build(tmp_path)["wheel"], tmp_path)
    project = tmp_path / "project"
    for folder in ("org", "out"):
        (project / folder).mkdir(parents=True)
    (project / "pyproject.toml").write_text(
        '[tool.quantcheck]\npreset = "quick"\nmax-new-tokens = 12\n'
    )
    (project / "org/model").symlink_to(store.reference())
    candidate, reports = project / "out/model-w4a16", project / "reports"

    def release(model):
        candidate.unlink(missing_ok=True)
        candidate.symlink_to(model)
        test = examples("pipelines.md", "python")[0]
        argv = [f"--quantcheck-report-dir={reports}"]
        printed, cases = run_pytest(project, test, *argv, python=venv / "bin/python")
        print(printed)
        report = quantcheck.load_report(reports / "test_models-test_release.json")
        return cases["test_release"], report

    # A model this small meets the manual's budget only in 8 bits.
    case, report = release(small["w8a8"])
    assert case.outcome == "passed", case.message
    assert case.properties["quantcheck.engine"] == "vllm"
    assert 0 < float(case.properties["quantcheck.kl_mean"]) == report.logits.kl_mean < 0.1

    shutil.copy(reports / "test_models-test_release.json", project / "last-release.json")
    with (project / "pyproject.toml").open("a") as policy:
        policy.write('baseline = "last-release.json"\n')
    case, report = release(changed(small["w8a8"], lambda copy: copy.multiply(MODULE, 10)))
    assert case.outcome == "failure"
    assert f"First divergent: layer 7, {MODULE}" in case.message
    assert "Fix: Export again" in case.message
    assert "quantcheck/_" not in case.message
    assert case.properties["quantcheck.first_divergent"] == MODULE
    assert report.run.reference_cached
    assert "kl-regression" in [finding.code for finding in report.findings]
