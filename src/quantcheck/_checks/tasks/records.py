"""QUANT's replies to the tasks, and both models' scores."""

from quantcheck._schema.measurements import Record
from quantcheck._schema.report import Task
from quantcheck._schema.tasks import TaskReplies


class TaskRepliesRecord(Record):
    replies: TaskReplies = {}


class TaskScores(Record):
    rows: list[Task] = []
    # Why there are none.
    failure: str | None = None
