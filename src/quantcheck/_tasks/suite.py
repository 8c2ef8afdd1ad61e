"""A run's tasks: their requests for the engines, and lm-eval's scores for an engine's replies."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from lm_eval.evaluator import evaluate

from quantcheck._errors import QuantcheckError, UnmeasurableError, explained
from quantcheck._schema.tasks import TaskReplies, TaskReply, TaskRequest
from quantcheck._tasks.loading import SEED, as_lm_eval_runs, load
from quantcheck._tasks.model import RequestingModel

# A generative task with no more targets than this is a choice among them.
_MOST_LABELS = 10


@dataclass(frozen=True, slots=True)
class Score:
    """One metric of a task or a group, for one model."""

    value: float
    # Each item's result, and the function that makes a value of any list of them.
    items: list[Any]
    aggregate: Callable[[list[Any]], float]
    higher_is_better: bool
    # The share of the items that a guess gets right.
    chance: float


# By task, and then by metric.
Scores = dict[str, dict[str, Score]]


class TaskSuite:
    def __init__(
        self, names: list[str], limit: int | None, tokenizer: Any, context: int, may_run_code: bool
    ) -> None:
        """Load the tasks, and build their requests. Raises QuantcheckError for any that is bad."""
        self._loaded = load(names, may_run_code=may_run_code)
        self._limit, self._tokenizer, self._context = limit, tokenizer, context
        self._may_run_code = may_run_code
        # By task: its distinct requests.
        self.by_task = {name: self._requests_of(name) for name in self._loaded["tasks"]}

    @property
    def requests(self) -> list[TaskRequest]:
        return list({one.digest: one for own in self.by_task.values() for one in own}.values())

    def score(self, replies: TaskReplies) -> Scores:
        """Score one model's replies with lm-eval. A group that aggregates stands for its tasks."""
        with explained("lm-eval could not score the replies", UnmeasurableError), as_lm_eval_runs():
            for task in self._loaded["tasks"].values():
                task.set_fewshot_seed(SEED)
            found = evaluate(
                RequestingModel(self._tokenizer, self._context, lambda one: replies[one.digest]),
                self._loaded,
                limit=self._limit,
                bootstrap_iters=0,
                confirm_run_unsafe_code=self._may_run_code,
            )
        return {name: self._metrics(name, members, found) for name, members in self._rows().items()}

    def _requests_of(self, name: str) -> list[TaskRequest]:
        task, noted = self._loaded["tasks"][name], dict[str, TaskRequest]()

        def note(request: TaskRequest) -> TaskReply:
            noted[request.digest] = request
            return TaskReply()

        if getattr(task, "MULTIMODAL", False):
            raise QuantcheckError(f"The task {name} has images or audio, and only text is run.")
        if getattr(task, "UNSAFE_CODE", False) and not self._may_run_code:
            raise QuantcheckError(f"The task {name} runs code. Pass --confirm-run-unsafe-code.")
        model = RequestingModel(self._tokenizer, self._context, note)
        failure = f"The task {name} does not load"
        with explained(failure, passing=(QuantcheckError,)), as_lm_eval_runs():
            task.set_config("num_fewshot", task.get_config("num_fewshot") or 0)
            task.set_fewshot_seed(SEED)
            task.build_all_requests(limit=self._limit)
            for instance in task.instances:
                getattr(model, instance.request_type)([instance] * instance.repeats)
        # lm-eval only logs this, and fails once every request has been run.
        functions = (
            {} if task.get_config("process_results") else vars(task).get("_metric_fn_list", {})
        )
        if unknown := [metric for metric, function in functions.items() if function is None]:
            raise QuantcheckError(f"The task {name} has an unknown metric: {unknown[0]}.")
        return list(noted.values())

    def _rows(self) -> dict[str, list[str]]:
        """The outermost groups that aggregate, and the tasks outside them, with their members."""
        groups = [group for group in self._loaded["groups"].values() if group.has_aggregation]
        inner = {group.name for outer in groups for group in outer.get_all_groups()}
        rows = {
            group.name: [task.task_name for task in group.get_all_tasks()]
            for group in groups
            if group.name not in inner
        }
        grouped = {name for members in rows.values() for name in members}
        return rows | {name: [name] for name in self._loaded["tasks"] if name not in grouped}

    def _metrics(self, name: str, members: list[str], found: dict[str, Any]) -> dict[str, Score]:
        scores = {}
        for key, value in found["results"][name].items():
            metric, comma, filter = key.partition(",")
            if not comma or metric.endswith("_stderr") or not isinstance(value, int | float):
                continue
            items, chances, owner = [], [], None
            for member in members:
                task, samples = self._loaded["tasks"][member], found["samples"][member]
                if own := [one for one in samples if one["filter"] == filter and metric in one]:
                    items += [sample[metric] for sample in own]
                    chances += _chances(task, metric, own)
                    owner = task
            if owner is not None:
                scores[metric if filter == "none" else key] = Score(
                    float(value),
                    items,
                    owner.aggregation().get(metric, fmean),
                    owner.higher_is_better().get(metric) is not False,
                    fmean(chances),
                )
        return scores


def _chances(task: Any, metric: str, samples: list[dict[str, Any]]) -> list[float]:
    """The chance that a guess gets each item right."""
    if task.OUTPUT_TYPE == "multiple_choice" and metric.startswith("acc"):
        return [1 / len(task.doc_to_choice(sample["doc"])) for sample in samples]
    labels = len({sample["target_hash"] for sample in samples})
    is_choice = task.OUTPUT_TYPE == "generate_until" and 1 < labels <= _MOST_LABELS
    return [1 / labels if is_choice and len(samples) >= 4 * labels else 0.0] * len(samples)
