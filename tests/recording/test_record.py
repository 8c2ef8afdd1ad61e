"""`record`, and its folder in the place of the reference."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import quantcheck
from quantcheck._cli.commands import app
from quantcheck._recording.export import export
from quantcheck._recording.manifest import FORMAT_VERSION
from quantcheck._recording.store import open_recording, read_manifest, seal
from tests.pytest_plugin.project import examples
from zoo import short, tasks
from zoo.command import defects
from zoo.editing import Copy

# Written once by format 1, and never again: a model of 2 layers and 64 tokens, and its recording.
VERSION_1 = Path(__file__).with_name("version-1")
RECORDING, MODEL = VERSION_1 / "recording", VERSION_1 / "model"
# The same for format 2: one layer, with a projection wide enough to tell the two formats apart.
VERSION_2 = Path(__file__).with_name("version-2.tar.xz")
# And for format 3: a vision model.
VERSION_3 = Path(__file__).with_name("version-3.tar.xz")
# And for format 4: a projection so wide that its bands' outputs are kept for some channels only.
VERSION_4 = Path(__file__).with_name("version-4.tar.xz")
# And for format 5: chat templates, one of them in a subfolder.
VERSION_5 = Path(__file__).with_name("version-5.tar.xz")
# And for format 6: sketches of every weight, with experts and an MTP head's projection.
VERSION_6 = Path(__file__).with_name("version-6.tar.xz")
# And for format 7: the RTN baseline's sensitivities, and the replies to a task on TASK_ROWS.
VERSION_7 = Path(__file__).with_name("version-7.tar.xz")
# And for format 8: the traffic prompts, on a model that calls a tool.
VERSION_8 = Path(__file__).with_name("version-8.tar.xz")
# And for format 9: the engine's noise, from vLLM with kernels that were 6% off.
VERSION_9 = Path(__file__).with_name("version-9.tar.xz")
TASK_ROWS = [{"text": f"{n} is", "choices": ["odd", "even"], "label": n % 2} for n in range(4)]
HERE = {"engine": "transformers", "progress": False}


@pytest.fixture
def record(engine_here, tmp_path):
    def make(reference, out=tmp_path / "recording", **keywords):
        report = quantcheck.record(reference, out, **short.KEYWORDS | HERE | keywords)
        assert report.verdict == "pass", report
        return out

    return make


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(RECORDING, tmp_path / "stored")


def test_a_recording_gives_the_same_report_without_the_references_weights(
    record, compare_here, tiny_model, tiny_quantized, changed, tmp_path, monkeypatch
):
    reference = shutil.copytree(tiny_model(), tmp_path / "reference")
    module = "model.layers.2.mlp.up_proj"
    broken = changed(tiny_quantized["rotated"], lambda copy: copy.multiply(module, 1.5))
    live = compare_here(reference, broken)
    moved = record(reference).rename(tmp_path / "moved")
    shutil.rmtree(reference)
    monkeypatch.setenv("QUANTCHECK_CACHE", str(tmp_path / "another machine"))

    recorded = quantcheck.compare(moved, broken, max_kl=1e6, **HERE).to_dict()
    assert recorded["first_divergent"]["module"] == module
    # The worst prompts are traced only where the reference's weights are.
    assert (len(recorded["traces"]), len(live["traces"])) == (0, 3)
    # The command to repair it has each run's own options.
    for report in (recorded, live):
        command = report["findings"][0].pop("repair")
        assert command.startswith(f"quantcheck repair {reference} {broken} --out repaired")
    for key in set(recorded) - {"run", "traces"}:
        assert recorded[key] == live[key], key
    assert recorded["run"]["reference"] == live["run"]["reference"]
    assert recorded["run"]["prompts"] == live["run"]["prompts"]


def test_lint_sees_the_same_drift_from_a_recording(record, tiny_model, changed):
    tower, dead = "model.visual.blocks.0.attn.qkv", "model.language_model.layers.2.mlp.up_proj"
    reference = changed(tiny_model("qwen3_vl"), lambda copy: copy.multiply(dead, 0))

    def drift(copy):
        copy.multiply(tower, 1.05)
        copy.multiply("model.language_model.layers.1.self_attn.q_norm", 1.1)
        copy.tensors["model.language_model.embed_tokens.weight"][40_000:40_100] = 0
        copy.config["text_config"]["rms_norm_eps"] = 0.1
        copy.file("generation_config.json")["top_k"] = 3

    def found(quantized, reference):
        report = quantcheck.lint(quantized, reference=reference, progress=False)
        return [
            (finding.code, finding.location, finding.evidence.get("modules"))
            for finding in report.findings
        ]

    recording, drifted = record(reference), changed(reference, drift)
    assert found(reference, recording) == []
    assert found(drifted, recording) == found(drifted, reference)
    assert all(
        name in str(found(drifted, recording)) for name in (tower, "q_norm", "embed", "config")
    )


def test_the_manuals_commands_pass(engine_here, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("org/model", "out/model-w4a16"):
        shutil.copytree(MODEL, name)
    policy = 'engine = "transformers"\nprompts = "prompts.txt"\nmax-new-tokens = 4\n'
    Path("prompts.txt").write_text("Hello there")
    Path("quantcheck.toml").write_text(policy + 'ref-args = "--max-model-len 64"')
    for line in examples("recording.md", "sh")[0].splitlines():
        with pytest.raises(SystemExit) as ending:
            app(line.split()[1:], obj=[])
        assert ending.value.code == 0, line
    repeated = quantcheck.record("org/model", "again", max_model_len=80, **HERE).run.command
    with pytest.raises(SystemExit) as ending:
        app([*repeated[1:], "--json", "report.json"], obj=[])
    assert "80" in quantcheck.load_report("report.json").run.reference.flags


def assert_lints_with_a_note(model, recording):
    report = quantcheck.lint(model, reference=recording, strict=True, progress=False)
    (note,) = report.findings
    assert (report.exit_code, note.code) == (0, "not-checked")
    assert "Record the reference again" in note.message


def test_a_recording_of_format_1_still_replaces_the_reference(engine_here, tmp_path):
    healthy = quantcheck.compare(RECORDING, MODEL, **HERE)
    assert healthy.verdict == "pass", healthy
    assert healthy.logits.kl_mean < 1e-3
    assert_lints_with_a_note(MODEL, RECORDING)
    copy = Copy(MODEL)
    copy.multiply("model.layers.1.mlp.down_proj", 1.5)
    broken = quantcheck.compare(RECORDING, copy.save(tmp_path / "broken"), **HERE).to_dict()
    assert [finding["location"]["module"] for finding in defects(broken)] == [
        "model.layers.1.mlp.down_proj"
    ]


def test_a_recording_of_format_2_still_replaces_the_reference(engine_here, changed, tmp_path):
    shutil.unpack_archive(VERSION_2, tmp_path)
    recording, model = tmp_path / "recording", tmp_path / "model"
    healthy = quantcheck.compare(recording, model, **HERE)
    assert (healthy.verdict, read_manifest(recording).format_version) == ("pass", 2), healthy
    assert healthy.logits.kl_mean < 1e-3
    assert_lints_with_a_note(model, recording)
    module = "model.layers.0.mlp.down_proj"
    broken = changed(model, lambda copy: copy.scales(module)[:, 1280:1408].mul_(0.5))
    (found,) = defects(quantcheck.compare(recording, broken, **HERE).to_dict())
    assert (found["location"]["module"], found["evidence"]["band"]) == (module, [1280, 1408])


def test_a_recording_of_format_3_still_replaces_the_reference(engine_here, changed, tmp_path):
    shutil.unpack_archive(VERSION_3, tmp_path)
    recording, model = tmp_path / "recording", tmp_path / "model"
    healthy = quantcheck.compare(recording, model, **HERE)
    assert (healthy.verdict, read_manifest(recording).format_version) == ("pass", 3), healthy
    assert {kind.name: kind.kl_mean for kind in healthy.logits.by_kind}["image"] < 1e-3
    module = "model.visual.blocks.1.mlp.linear_fc1"
    broken = changed(model, lambda copy: copy.multiply(module, 1.5))
    report = quantcheck.compare(recording, broken, **HERE)
    assert report.first_divergent.module == module, report


def test_a_recording_of_format_4_still_replaces_the_reference(engine_here, changed, tmp_path):
    shutil.unpack_archive(VERSION_4, tmp_path)
    recording, model = tmp_path / "recording", tmp_path / "model"
    healthy, manifest = quantcheck.compare(recording, model, **HERE), read_manifest(recording)
    assert (healthy.verdict, manifest.format_version) == ("pass", 4), healthy
    assert {projection.band_stride for projection in manifest.projections} == {1, 5}
    module = "model.layers.0.mlp.gate_proj"
    broken = changed(model, lambda copy: copy.scales(module)[:, 32:64].mul_(0.5))
    (found,) = defects(quantcheck.compare(recording, broken, **HERE).to_dict())
    assert (found["location"]["module"], found["evidence"]["blame"]) == (module, "weights")


def test_a_recording_of_format_5_still_replaces_the_reference(engine_here, tmp_path):
    shutil.unpack_archive(VERSION_5, tmp_path)
    recording, model = tmp_path / "recording", tmp_path / "model"
    healthy, manifest = quantcheck.compare(recording, model, **HERE), read_manifest(recording)
    assert (healthy.verdict, manifest.format_version) == ("pass", 5), healthy
    (recording / "reference/additional_chat_templates/rag.jinja").write_text("")
    with pytest.raises(quantcheck.QuantcheckError, match=r"rag\.jinja does not match"):
        quantcheck.lint(model, reference=recording)


def test_a_recording_of_format_6_still_shows_every_weight(changed, tmp_path):
    shutil.unpack_archive(VERSION_6, tmp_path)
    recording, model = tmp_path / "recording", tmp_path / "model"
    assert read_manifest(recording).format_version == 6
    assert quantcheck.lint(model, reference=recording, progress=False).findings == []
    modules = ["model.layers.0.mlp.experts.1.up_proj", "mtp.fc"]

    def spoil(copy):
        for module in modules:
            copy.scales(module)[5].neg_()

    report = quantcheck.lint(changed(model, spoil), reference=recording, progress=False)
    found = [(one.location.module, one.evidence["rows"]["runs"]) for one in report.findings]
    assert found == [(module, [[5, 6]]) for module in modules]


def test_a_recording_of_format_7_still_gives_a_baseline_and_task_scores(engine_here, tmp_path):
    shutil.unpack_archive(VERSION_7, tmp_path)
    recording, task = tmp_path / "recording", tasks.choice_task(tmp_path, "parity", TASK_ROWS)
    assert read_manifest(recording).format_version == 7
    report = quantcheck.compare(recording, tmp_path / "w4a16", tasks=task, **HERE)
    assert report.logits.kl_rtn == pytest.approx(0.00603, rel=0.01)
    scores = [(row.metric, row.items, row.reference) for row in report.tasks]
    assert scores == [("acc", 4, 0.5), ("acc_norm", 4, 0.5)]


def test_a_recording_of_format_8_still_scores_its_traffic_prompts(engine_here, tmp_path):
    shutil.unpack_archive(VERSION_8, tmp_path)
    assert read_manifest(tmp_path / "recording").format_version == 8
    report = quantcheck.compare(tmp_path / "recording", tmp_path / "model", **HERE).to_dict()
    traffic = [prompt for prompt in report["prompts"] if prompt["traffic"]]
    assert (report["verdict"], len(traffic)) == ("pass", 7)
    assert all(prompt["tokens"] and prompt["kl_mean"] < 0.01 for prompt in traffic)
    assert report["behaviours"][0]["reference_sound"] > 0


def test_a_recording_of_format_9_still_allows_for_its_engines_noise(engine_here, tmp_path):
    shutil.unpack_archive(VERSION_9, tmp_path)
    assert read_manifest(tmp_path / "recording").format_version == 9
    report = quantcheck.compare(tmp_path / "recording", tmp_path / "model", **HERE).to_dict()
    assert report["verdict"] == "pass", report["findings"]
    assert min(row["error"] for row in report["modules"] if row["layer"] is not None) > 0.04


def test_a_sample_of_the_outputs_finds_a_dead_group_in_a_rotated_model(
    compare_here, tiny_model, tiny_quantized, changed, monkeypatch, tmp_path
):
    monkeypatch.setattr("quantcheck._checks.probes.probe_recording.band_stride", lambda _: 3)
    monkeypatch.setenv("QUANTCHECK_CACHE", str(tmp_path))
    module, rotated = "model.layers.2.mlp.down_proj", tiny_quantized["rotated"]
    assert defects(compare_here(tiny_model(), rotated)) == []
    broken = changed(rotated, lambda copy: copy.scales(module)[:, 2].zero_())
    (found,) = defects(compare_here(tiny_model(), broken))
    assert (found["location"]["module"], found["evidence"]["blame"]) == (module, "weights")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_any_changed_cut_or_missing_file_is_refused_by_name(stored, data):
    files = sorted(
        path for path in stored.rglob("*") if path.is_file() and path.suffix != ".sha256"
    )
    path = data.draw(st.sampled_from(files))
    whole = path.read_bytes()
    at = data.draw(st.integers(0, len(whole) - 1))
    flipped = whole[:at] + bytes([whole[at] ^ 1 << data.draw(st.integers(0, 7))]) + whole[at + 1 :]
    damaged = data.draw(st.sampled_from([flipped, whole[:at], None]))
    try:
        path.unlink() if damaged is None else path.write_bytes(damaged)
        with pytest.raises(quantcheck.QuantcheckError, match=f"{path.name}|Upgrade"):
            quantcheck.compare(stored, MODEL, **HERE)
    finally:
        path.write_bytes(whole)


def of_a_later_format(folder):
    seal(folder, read_manifest(folder).model_copy(update={"format_version": FORMAT_VERSION + 1}))


@pytest.mark.parametrize(
    ("change", "argv", "said"),
    [
        (of_a_later_format, [], f"and this release reads up to {FORMAT_VERSION}. Upgrade"),
        (lambda folder: (folder / "recording.sha256").unlink(), [], "recording.sha256 is missing"),
        (lambda folder: (folder / "reference/chat_template.jinja").touch(), [], "was added to it"),
        (None, ["--preset", "thorough"], "recorded with --preset quick, and this run asks for"),
        (None, ["--max-new-tokens", "5"], "recorded with --max-new-tokens 8"),
        (None, ["--prompts", "other.txt"], "recorded on other prompts"),
        (None, ["--ref-args", "-tp 2"], "--ref-args can't change"),
    ],
)
def test_a_mismatch_is_refused(command, stored, tmp_path, monkeypatch, change, argv, said):
    monkeypatch.chdir(tmp_path)
    Path("other.txt").write_text("Hello there\n")
    if change:
        change(stored)
    code, printed = command("compare", stored, MODEL, *argv)
    assert (code, said in printed) == (2, True), printed


def test_a_recording_is_no_model_and_no_reference_for_another(command, tiny_model):
    assert "is a recording, which has no weights" in command("compare", MODEL, RECORDING)[1]
    assert "is a recording, which has no weights" in command("smoke", RECORDING)[1]
    assert "unrelated models" in command("compare", RECORDING, tiny_model())[1]


def test_a_recording_that_is_replaced_during_a_run_gives_no_verdict(
    stored, engine_here, monkeypatch
):
    from quantcheck._checks.layers import tracing

    def replace(*_):
        seal(stored, read_manifest(stored).model_copy(update={"prompts_source": "another"}))

    monkeypatch.setattr(tracing, "trace_worst", replace)
    with pytest.raises(quantcheck.QuantcheckError, match="was replaced during the run"):
        quantcheck.compare(stored, MODEL, **HERE)


@pytest.mark.parametrize(
    ("out", "more", "said"),
    [
        ("stored/notes.txt", [], "is a file"),
        ("stored", [], "holds notes.txt, which is no part of a recording"),
        (MODEL, [], "holds config.json"),
        (".", [], "can't be replaced whole"),
        ("stored/notes.txt/inside", [], "Can't write"),
        ("new", ["--json", "new/report.json"], "--json can't be written into new"),
        ("", [], "--out needs the name"),
    ],
)
def test_out_never_costs_the_user_a_file(command, stored, monkeypatch, out, more, said):
    monkeypatch.chdir(stored.parent)
    (stored / "notes.txt").write_text("mine")
    before = sorted(stored.parent.rglob("*"))
    code, printed = command("record", MODEL, "--out", out, *more)
    assert (code, said in printed) == (2, True), printed
    assert sorted(stored.parent.rglob("*")) == before


@pytest.mark.parametrize("name", ["reference/notes.txt", "reference/drafts/a.md"])
@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_file_put_deep_into_a_recording_is_not_replaced_with_it(
    command, stored, name, is_damaged
):
    (stored / name).parent.mkdir(exist_ok=True)
    (stored / name).write_text("mine")
    if is_damaged:
        (stored / "recording.json").write_text("{")
    code, printed = command("record", MODEL, "--out", stored)
    assert (code, f"holds {'/'.join(name.split('/')[:2])}, which" in printed) == (2, True), printed


def test_another_programs_recording_json_is_not_replaced(command, tmp_path):
    (tmp_path / "recording.json").write_text('{"speaker": 2}')
    assert "holds recording.json, which" in command("record", MODEL, "--out", tmp_path)[1]


def test_a_failed_run_leaves_the_old_recording(record, stored, changed):
    def poison(copy):
        copy.tensors["model.norm.weight"][0] = torch.nan

    digest = open_recording(stored).digest
    with pytest.raises(quantcheck.QuantcheckError, match="NaN"):
        record(changed(MODEL, poison), stored)
    assert open_recording(stored).digest == digest
    assert not list(stored.parent.glob(".quantcheck*"))
    assert open_recording(record(MODEL, stored, max_new_tokens=3)).digest != digest


def test_a_file_that_changes_before_it_is_copied_is_not_sealed_as_intact(stored, tmp_path):
    manifest = open_recording(stored).manifest
    with (stored / "head.safetensors").open("ab") as file:
        file.write(b"0")
    export(stored, manifest, tmp_path / "out", lambda _: None)
    with pytest.raises(quantcheck.QuantcheckError, match=r"head\.safetensors does not match"):
        open_recording(tmp_path / "out")


def test_runs_that_write_one_folder_at_once_leave_one_whole_recording(tmp_path):
    def write(name):
        manifest = read_manifest(RECORDING).model_copy(update={"prompts_source": name})
        export(
            RECORDING,
            manifest,
            tmp_path / "out",
            lambda folder: (folder / "config.json").write_text(name),
        )

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write, map(json.dumps, range(20))))
    winner = open_recording(tmp_path / "out").manifest.prompts_source
    assert (tmp_path / "out/reference/config.json").read_text() == winner
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
