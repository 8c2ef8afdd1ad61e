"""An engine is one class and a registration, and nothing else knows it by name."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

import quantcheck
from quantcheck._engines.discovery import choose_engine
from quantcheck._engines.interface import load_engine_class
from quantcheck._engines.registry import ENGINES, SERVER, Registration, capabilities_of, register
from quantcheck._errors import is_own_bug
from quantcheck._schema.engines import Capabilities
from zoo import short
from zoo.command import quantcheck as in_a_shell

PACKAGE = Path(quantcheck.__file__).parent
# As it would stand in registry.py.
TOY_REGISTRATION = """
from quantcheck._engines.registry import Capabilities, Registration, register
register(Registration("toy", "toy_engine:ToyEngine", Capabilities("Toy"), ("toy_engine",)))
"""


@pytest.fixture
def with_toy(tmp_path):
    """An environment in which quantcheck and its child process have the toy engine."""
    (tmp_path / "sitecustomize.py").write_text(TOY_REGISTRATION)
    (tmp_path / "toy_engine.py").symlink_to(Path(__file__).with_name("toy_engine.py"))
    return os.environ | {"PYTHONPATH": str(tmp_path), "COLUMNS": "200"}


@pytest.mark.integration
def test_a_toy_engine_runs_a_comparison(with_toy, tiny_model, tmp_path):
    flags = ["--engine", "toy", *short.flags(tmp_path)]
    report = in_a_shell("compare", tiny_model(), tiny_model(), *flags, env=with_toy)
    assert (report["run"]["engine"], report["run"]["version"]) == ("toy", "7.7"), report["stdout"]
    assert report["logits"]["kl_mean"] < 1e-6


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--help"], "auto|vllm|transformers|toy"),
        (["--engine", "tgi"], "choose auto, vllm, transformers or toy"),
        (["--engine", "toy", "--kv-cache-dtype", "fp8"], "needs vLLM, and the engine is Toy"),
        (["--engine", "toy", "--dtype", "float16"], "The toy engine has no float16"),
    ],
)
def test_the_options_follow_from_the_registration(with_toy, tiny_model, flags, message):
    command = [sys.executable, "-m", "quantcheck", "smoke", tiny_model(), *flags]
    done = subprocess.run(command, env=with_toy, capture_output=True, text=True)
    assert message in done.stdout + done.stderr


def test_an_error_in_a_registered_engines_package_is_not_our_bug(monkeypatch):
    engine = {"__package__": "toy"}
    ours = {"__package__": "quantcheck", "engine": engine}
    exec("def forward(): return 1 / 0", engine)
    with pytest.raises(ZeroDivisionError) as raised:
        exec("engine['forward']()", ours)
    assert is_own_bug(raised.value)
    monkeypatch.setitem(ENGINES, "toy", Registration("toy", "toy:Toy", Capabilities(), ("toy",)))
    assert not is_own_bug(raised.value)


def test_an_engine_that_is_missing_or_broken_says_what_to_do(monkeypatch):
    absent = Registration("toy", "no_toy:Toy", Capabilities("Toy"), ("no_toy",))
    monkeypatch.setitem(ENGINES, "toy", absent)
    with pytest.raises(quantcheck.QuantcheckError, match=r"Toy is not installed.*transformers"):
        choose_engine("toy")
    with pytest.raises(quantcheck.QuantcheckError, match="Toy is installed but does not start"):
        load_engine_class("toy")


@pytest.mark.parametrize("name", ["auto", "server", "vllm"])
def test_a_name_is_registered_once(name):
    with pytest.raises(ValueError, match="is taken"):
        register(Registration(name, "toy:Toy", Capabilities(), ("toy",)))


def test_a_stored_name_always_has_capabilities():
    assert capabilities_of(SERVER).is_remote
    assert capabilities_of("tgi") == Capabilities(title="tgi")


def test_choosing_an_engine_imports_none():
    program = (
        "import sys\n"
        "from quantcheck._engines.discovery import choose_engine\n"
        "choose_engine('auto').capabilities\n"
        "assert not {'torch', 'vllm', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def comparisons_with_an_engines_name(source):
    """Each comparison, or `case`, that has an engine's name for an operand."""

    def is_name(node):
        if isinstance(node, ast.Tuple | ast.List | ast.Set):
            return any(map(is_name, node.elts))
        if isinstance(node, ast.Name):
            return node.id == "SERVER"
        return isinstance(node, ast.Constant) and node.value in (SERVER, *ENGINES)

    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare) and any(map(is_name, (node.left, *node.comparators))):
            yield ast.unparse(node)
        elif isinstance(node, ast.MatchValue) and is_name(node.value):
            yield f"case {ast.unparse(node)}"


def test_no_module_outside_the_engines_asks_for_one_by_name():
    assert list(comparisons_with_an_engines_name("engine in (None, 'vllm')"))
    # `--generation-config vllm` is vLLM's own flag, and a scorer is who scored an answer.
    other_meanings = ("generation", "scorer")
    found = [
        f"{path.relative_to(PACKAGE)}: {comparison}"
        for path in sorted(PACKAGE.rglob("*.py"))
        if not path.is_relative_to(PACKAGE / "_engines")
        for comparison in comparisons_with_an_engines_name(path.read_text(encoding="utf-8"))
        if not any(meaning in comparison for meaning in other_meanings)
    ]
    assert found == []
