"""What `--tasks` takes, and what it refuses before any engine starts."""

import sys
from pathlib import Path

import lm_eval
import pytest
import yaml

from quantcheck._options.policy import load_policy
from quantcheck._schema.tasks import TaskReply
from quantcheck._tasks import loading
from quantcheck._tasks.suite import TaskSuite
from zoo import tasks, tiny

pytestmark = pytest.mark.integration
ROWS = [{"text": f"{n} is", "choices": ["a", "b"], "label": 0, "answer": "a"} for n in range(6)]


@pytest.fixture
def refusal(command, tiny_model):
    def refused(*argv):
        code, printed = command("compare", tiny_model(), tiny_model(), *argv)
        assert code == 2
        return printed

    return refused


def suite(*paths, may_run_code=False, limit=None):
    return TaskSuite(list(map(str, paths)), limit, tiny.byte_tokenizer(), 64, may_run_code)


@pytest.mark.parametrize(
    ("config", "why"),
    [
        ({"dataset_kwargs": {"data_files": {"test": "absent.jsonl"}}}, "does not load"),
        ({"doc_to_text": "{{no_such_column}}"}, "does not load"),
        ({"metric_list": [{"metric": "exact_matsch", "aggregation": "mean"}]}, "exact_matsch"),
        ({"generation_kwargs": {"until": ["."], "num_beams": 4}}, "num_beams"),
        ({"unsafe_code": True}, "--confirm-run-unsafe-code"),
        ({"include": "bad.yaml"}, "includes itself"),
    ],
)
def test_a_bad_task_is_refused(refusal, tmp_path, monkeypatch, config, why):
    # lm-eval would look on the Hub for a metric that it lacks.
    monkeypatch.setitem(sys.modules, "evaluate", None)
    assert why in refusal("--tasks", tasks.generative_task(tmp_path, "bad", ROWS, **config))


def test_a_missing_file_and_options_without_tasks_are_refused(refusal, tmp_path):
    assert "absent.yaml" in refusal("--tasks", tmp_path / "absent.yaml")
    (broken := tmp_path / "broken.yaml").write_text("task: [")
    assert "is not YAML" in refusal("--tasks", broken)
    assert "--tasks names no task" in refusal("--tasks", " , ")
    assert "--min-recovery needs --tasks" in refusal("--min-recovery", 0.9)
    assert "--tasks-limit 0" in refusal("--tasks", broken, "--tasks-limit", 0)
    assert "a task" in refusal("--tasks", broken, "--json", broken)


def test_lm_evals_own_names_are_known_and_one_that_runs_code_needs_the_users_word(
    refusal, monkeypatch
):
    # The whole index takes seconds to build.
    folders = ("gsm8k", "hellaswag", "humaneval", "humaneval_infilling")
    root = Path(lm_eval.__file__).with_name("tasks")
    manager = loading.TaskManager(
        include_path=[root / one for one in folders], include_defaults=False
    )
    monkeypatch.setattr(loading, "TaskManager", lambda **_: manager)
    assert "Did you mean gsm8k?" in refusal("--tasks", "gsm8kk")
    assert "humaneval runs code" in refusal("--tasks", "humaneval")
    assert loading._runs_code("humaneval_infilling", manager, [], set())
    assert not loading._runs_code("hellaswag", manager, [], set())


def test_a_tasks_own_python_is_not_imported_without_the_users_word(refusal, tmp_path):
    path, mark = tasks.choice_task(tmp_path, "coded", ROWS), tmp_path / "ran"
    (tmp_path / "helpers.py").write_text(f"open({str(mark)!r}, 'w')\nsame = lambda rows: rows\n")
    (tmp_path / "shared.yaml").write_text("process_docs: !function helpers.same\n")
    path.write_text(path.read_text() + "include: shared.yaml\n")
    assert "runs code" in refusal("--tasks", path)
    assert not mark.exists()
    assert len(suite(path, may_run_code=True).requests) == 2 * len(ROWS)
    assert mark.exists()


def test_a_policy_names_tasks_from_its_own_folder_and_a_found_one_names_no_file(
    refusal, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ci").mkdir()
    policy = 'tasks = "gsm8k, own.yaml"\ntasks-limit = 5\nmin-recovery = 0.9\n'
    (tmp_path / "ci/quantcheck.toml").write_text(policy)
    assert load_policy("ci/quantcheck.toml").values["tasks"] == ("gsm8k", "ci/own.yaml")
    monkeypatch.chdir(tmp_path / "ci")
    assert "the task own.yaml, which can run code" in refusal()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_task_file_is_read_as_editors_save_it(tmp_path, encoding):
    path = tasks.choice_task(tmp_path, "saved", ROWS)
    clean = suite(path).requests
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert suite(path).requests == clean


def test_a_group_that_aggregates_is_one_row_over_all_of_its_items(tmp_path, monkeypatch):
    own = loading.TaskManager
    monkeypatch.setattr(
        loading, "TaskManager", lambda **given: own(**given | {"include_defaults": False})
    )
    tasks.choice_task(tmp_path, "first", ROWS)
    tasks.choice_task(tmp_path, "second", [row | {"label": 1} for row in ROWS[:2]])
    group = {"group": "both", "task": ["first", "second"]}
    group["aggregate_metric_list"] = [{"metric": "acc", "weight_by_size": True}]
    (path := tmp_path / "both.yaml").write_text(yaml.safe_dump(group))
    loaded = suite(path)
    replies = {one.digest: TaskReply(logprob=-one.token_ids[-1]) for one in loaded.requests}
    ((name, metrics),) = loaded.score(replies).items()
    assert (name, list(metrics)) == ("both", ["acc"])
    assert (metrics["acc"].value, len(metrics["acc"].items), metrics["acc"].chance) == (
        0.75,
        8,
        0.5,
    )


def test_few_shot_examples_repeat_and_each_sample_has_its_own_seed(tmp_path):
    sampled = {
        "until": ["."],
        "max_gen_toks": 4,
        "do_sample": True,
        "temperature": 0.5,
        "top_p": 0.9,
    }
    config = {"num_fewshot": 2, "fewshot_split": "test", "repeats": 2, "generation_kwargs": sampled}
    path = tasks.generative_task(tmp_path, "shots", ROWS, **config)
    loaded, fewer = suite(path), suite(path, limit=2)
    assert [one.sampling.seed for one in loaded.requests] == [1, 2] * len(ROWS)
    assert fewer.requests == loaded.requests[:4]
    replies = {one.digest: TaskReply(text="a. More") for one in loaded.requests}
    assert loaded.score(replies)["shots"]["exact_match"].value == 1
