"""The examples in the manual and the README, on a candidate that is cut short."""

import re
import shlex

import datasets
import pytest
from PIL import Image

import quantcheck
from quantcheck._cli.commands import app
from quantcheck._options.presets import PRESETS
from quantcheck._prompts.sources import load_prompts
from tests.pytest_plugin.project import examples, make_models, serving

pytestmark = pytest.mark.integration
PAGES = ("prompts.md", "pipelines.md", "lint.md", "large-models.md", "../README.md")


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_models(tmp_path, "out/model-w4a16", "out/last-release", "org/model-awq")
    rows, *_, tools = examples("prompts.md", "jsonl")
    (tmp_path / "org/chats").mkdir()
    files = {"prompts.jsonl": rows, "tools.jsonl": tools, "org/chats/test.jsonl": tools}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    return tmp_path


@pytest.mark.parametrize("language", ["jsonl", "csv"])
def test_each_line_of_a_prompts_file_is_a_prompt(tmp_path, language):
    blocks = examples("prompts.md", language)
    assert blocks
    for name in re.findall(r'"([\w/]+\.(?:png|jpg))"', "".join(blocks)):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (32, 32)).save(tmp_path / name)
    for block in blocks:
        (path := tmp_path / f"example.{language}").write_text(block)
        assert len(load_prompts(path, PRESETS["quick"])) == block.count("\n") - (language == "csv")


def test_each_command_gives_a_verdict(project):
    blocks = [block for page in PAGES for kind in ("sh", "yaml") for block in examples(page, kind)]
    commands = re.findall(
        r"^(?:- run: )?quantcheck (.*)", "".join(blocks).replace("\\\n", ""), re.M
    )
    # These run the reference or download a data set. The servers' and the tasks' tests cover them.
    commands = [one for one in commands if not re.match("compare .*(http://|--tasks)", one)]
    assert len(commands) > 5
    # A report is judged after it was saved.
    commands.sort(key=lambda command: command.startswith("judge"))
    with serving() as url:
        for command in commands:
            argv = shlex.split(command.replace("http://localhost:8000", url), comments=True)
            split = argv.index("--") if "--" in argv else len(argv)
            with pytest.raises(SystemExit) as exiting:
                app(argv[:split], obj=argv[split + 1 :])
            assert exiting.value.code == (0 if url in argv else 1), command
    assert "damaged-file" in (project / "report.md").read_text()


def test_the_policy_reaches_a_run(project):
    (project / "pyproject.toml").write_text(examples("pipelines.md", "toml")[0])
    run = quantcheck.compare("org/model", "out/model-w4a16").run
    assert (run.max_kl, run.prompts["count"], len(run.allow)) == (0.1, 4, 2)


def test_a_sample_of_a_large_data_set_is_run(project):
    names = {"dataset": datasets.Dataset.from_dict({"question": list(map(str, range(2000)))})}
    *steps, last = examples("prompts.md", "python")[0].splitlines()
    exec("\n".join([*steps, f"report = {last}"]), names)
    assert names["report"].run.prompts["count"] == 200
