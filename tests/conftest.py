import gc
import os
import sys
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from filelock import FileLock
from hypothesis import settings

import quantcheck
from quantcheck._cli import main
from zoo import here, short, store, tiny, warm
from zoo.command import quantcheck as in_a_shell
from zoo.editing import Copy

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.register_profile("fuzz", deadline=None, max_examples=3000, database=None)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))

TINY_RECIPES = (
    "w4a16",
    "w4a16-asymmetric",
    "w4a16-channel",
    "w3a16-asymmetric",
    "w8a16",
    "awq-export",
    "gptq-export",
    "fp8",
    "nvfp4",
    "smoothed",
    "rotated",
)
EXPERT_RECIPES = (
    *("w8a8", "w4a16", "w4a16-asymmetric", "w4a16-channel", "awq-export", "gptq-export"),
    *("fp8", "fp8-block", "nvfp4a16", "mxfp4"),
)
_ENGINE_FOLDERS = ("commands", "engines", "gpu", "long", "recording", "repair", "runner")
_QUANTIZED_FIXTURES = {"small", "tiny_quantized", "tiny_experts"}


def pytest_configure(config):
    # OpenMP threads that spin while they wait slow an engine severalfold beside the other process.
    # xdist's processes inherit this before they import torch.
    if config.getoption("numprocesses", None):
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def pytest_collection():
    # Imports make millions of objects that never die, and each collection walks them again.
    gc.set_threshold(200_000)


def pytest_collection_finish():
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under xdist, one process runs the engines, one at a time, and then shares the other files."""
    for item in items:
        if item.path.parent.name == "long":
            item.add_marker("long")
        group = "engines" if _has_an_engine(item) else f"{item.path.parent.name}-{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))
    # The other process makes the quantized checkpoints first, so those that need them can wait.
    waiting = {item.path for item in items if _QUANTIZED_FIXTURES & {*item.fixturenames}}
    items.sort(
        key=lambda item: (not _has_an_engine(item), (item.path in waiting) == _has_an_engine(item))
    )


def _has_an_engine(item):
    if "quickly" in item.fixturenames:
        return True
    # A tiny model in the test's own process runs on one thread.
    if "engine_here" in item.fixturenames:
        return False
    if item.get_closest_marker("engine"):
        return True
    return item.path.parent.name in _ENGINE_FOLDERS and "command" not in item.fixturenames


def pytest_runtest_setup(item):
    # An engine's threads wait for each other, so it must not lose a core.
    if "PYTEST_XDIST_WORKER" in os.environ and not _has_an_engine(item):
        os.setpriority(os.PRIO_PROCESS, 0, 7)
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


@pytest.fixture(scope="session")
def common(tmp_path_factory):
    """A folder that all of xdist's processes share."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """Recordings are shared by the tests, and never with the user's own."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUANTCHECK_CACHE", str(folder))
        patch.setenv("COLUMNS", "100")
        yield folder


@pytest.fixture(scope="session")
def small():
    """The small real model, quantized by llm-compressor."""
    return store.quantized("w8a8", "w4a16")


@pytest.fixture(scope="session")
def short_flags(tmp_path_factory):
    return short.flags(tmp_path_factory.mktemp("prompts"))


@pytest.fixture(scope="session")
def quickly():
    """The command, with warm engines where a fork is safe and the environment is the usual one."""
    can_fork = warm.can_fork()

    def run(*argv, env=None):
        return in_a_shell(*argv, env=env, runner=warm.run if can_fork and not env else None)

    return run


@pytest.fixture(scope="session")
def run(quickly, short_flags):
    """The command on a short run, in the engine that is installed: vLLM, where there is one."""

    def compare(quantized, *flags, reference=store.MODEL, env=None):
        return quickly("compare", reference, quantized, *short_flags, *flags, env=env)

    return compare


@pytest.fixture(scope="session")
def tiny_model(common):
    return lambda architecture="llama": _built(architecture, common / "tiny" / architecture)


def _built(architecture, folder, **sizes):
    with FileLock(f"{folder}.lock"):
        return folder if folder.exists() else tiny.build(architecture, folder, **sizes)


@pytest.fixture(scope="session")
def tiny_quantized(tiny_model, common):
    """The tiny Llama in every format, each with the weights as its quantizer reads them back."""
    (folder := common / "tiny-quantized").mkdir(exist_ok=True)
    targets = {recipe: folder / recipe for recipe in TINY_RECIPES}
    return store.quantize(tiny_model(), targets, options=["--dequantized"])


@pytest.fixture(scope="session")
def tiny_experts(common):
    """A tiny MoE that FP8's blocks divide, and its copies with quantized experts, by recipe."""
    folder = common / "tiny-experts"
    sizes = {"moe_intermediate_size": 128, "head_dim": 64, "num_hidden_layers": 2, "num_experts": 4}
    reference = _built("qwen3_moe", folder / "reference", **sizes)
    targets = {recipe: folder / recipe for recipe in (*EXPERT_RECIPES, "smoothed")}
    options = ["--dequantized", "--ignore", "re:.*mlp.gate$"]
    return reference, store.quantize(reference, targets, options=options)


@pytest.fixture
def changed(tmp_path):
    """A copy of a checkpoint, after `change(copy)`."""

    def make(source, change):
        copy = Copy(source)
        change(copy)
        return copy.save(tmp_path / f"changed-{len(list(tmp_path.iterdir()))}")

    return make


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs a command that must start no engine, and gives its exit code and all that it printed."""

    def no_engine(*_):
        pytest.fail("an engine was started")

    def run(*argv):
        monkeypatch.setattr("quantcheck._runner.engine_runner.run_job", no_engine)
        monkeypatch.setattr("quantcheck._runner.engine_runner.prewarmed", nullcontext)
        monkeypatch.setattr(sys, "argv", ["quantcheck", *map(str, argv)])
        with pytest.raises(SystemExit) as ended:
            main()
        printed = " ".join("".join(capsys.readouterr()).split())
        assert "Traceback" not in printed
        assert "bug in quantcheck" not in printed
        return ended.value.code, printed

    monkeypatch.setattr("signal.signal", lambda *_: None)
    return run


@pytest.fixture
def engine_here(monkeypatch):
    here.move_in(monkeypatch)


@pytest.fixture
def compare_here(engine_here):
    """A short `compare` with the transformers engine."""

    def compare(reference, quantized, **keywords):
        # A random model's logits are noise, so its KL says nothing about a format.
        keywords = short.KEYWORDS | {"engine": "transformers", "max_kl": 1e6} | keywords
        report = quantcheck.compare(reference, quantized, **keywords)
        return report.to_dict() | {"exit_code": report.exit_code, "stdout": str(report)}

    return compare


@pytest.fixture
def recorded(quickly, short_flags, tmp_path):
    """Records a reference with the command, and gives a `compare` against that folder."""

    def record(reference, *flags):
        folder = tmp_path / "recording"
        made = quickly("record", reference, "--out", folder, *short_flags, *flags)
        assert made["verdict"] == "pass", made["stdout"]
        return partial(quickly, "compare", folder)

    return record
