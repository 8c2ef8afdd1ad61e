"""The tasks that a command's options ask for, loaded before any engine starts."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._errors import QuantcheckError, explained
from quantcheck._options.declared import TaskOptions
from quantcheck._options.flags import EngineFlags
from quantcheck._options.task_names import task_names
from quantcheck._progress import showing_progress
from quantcheck._prompts.encode import load_tokenizer
from quantcheck._prompts.templates import tokenizer_folder

if TYPE_CHECKING:
    from quantcheck._tasks.suite import TaskSuite

# lm-eval's, for a model whose config gives none.
_DEFAULT_CONTEXT = 2048


def load_suite(
    options: TaskOptions, reference: Checkpoint, flags: EngineFlags, *, shows_progress: bool
) -> "TaskSuite | None":
    """Load the tasks, encoded by the reference's tokenizer so that both models get the same ids."""
    if not (names := task_names(options.tasks)):
        return None
    if find_spec("lm_eval") is None:
        raise QuantcheckError(
            '--tasks needs lm-eval. In quantcheck\'s folder, run: pip install ".[tasks]"'
        )
    with showing_progress("tasks", enabled=shows_progress) as update:
        update("loading", None)
        with explained("--tasks needs lm-eval 0.4.13 or later, and it does not start"):
            from quantcheck._tasks.suite import TaskSuite
        with explained("The reference's tokenizer does not load"):
            folder = str(tokenizer_folder(reference.folder, flags))
            tokenizer = load_tokenizer(folder, trust_remote_code=flags.trusts_code)
        context = flags.max_model_len or reference.context or _DEFAULT_CONTEXT
        return TaskSuite(
            names, options.tasks_limit, tokenizer, context, options.confirm_run_unsafe_code
        )
