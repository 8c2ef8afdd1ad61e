"""What a policy may do if it was only found, and not named: it may have come with a download."""

import os
from collections.abc import Iterable
from os.path import realpath
from pathlib import Path

from quantcheck._checkpoint.locate import is_recording
from quantcheck._checkpoint.model_files import holds_model
from quantcheck._errors import QuantcheckError
from quantcheck._options.declared import EngineOptions, PathLike
from quantcheck._options.flags import EngineFlags
from quantcheck._options.foreign_code import code_to_run
from quantcheck._options.policy import Policy, find_policy, load_policy
from quantcheck._options.task_names import is_task_file
from quantcheck._wording import some


def policy_for(given: EngineOptions, models: Iterable[PathLike | None]) -> Policy:
    """The policy that `config` names, else the nearest one, if it is safe to apply unasked."""
    if given.config is not None:
        return load_policy(given.config)
    policy = found_policy(Path.cwd(), models)
    require_no_code(policy, given.trust_remote_code)
    return policy


def found_policy(
    start: Path, models: Iterable[PathLike | None], option: str = "--config"
) -> Policy:
    """The nearest policy from `start` upwards. It can waive findings, so no model may bring one."""
    if (path := find_policy(start)) is None:
        return Policy()
    sources = (os.fspath(model) for model in models if model)
    named = {realpath(os.path.expanduser(source)) for source in sources if "\0" not in source}
    home = Path(realpath(path.parent))
    for folder in (home, *home.parents):
        if str(folder) in named or holds_model(folder) or is_recording(folder):
            raise QuantcheckError(
                f"{path} lies inside the checkpoint {folder}, and may have come with it. If it is "
                f"yours, name it with {option}."
            )
    return load_policy(os.path.relpath(path))


def require_no_code(
    policy: Policy, trust_remote_code: bool | None, option: str = "--config"
) -> None:
    """Refuse a found policy that would run code. `trust_remote_code` is what the caller said."""
    flags = policy.flags()
    if trust_remote_code is not None:
        flags = flags.changed({"trust_remote_code": False})
    ref_flags = EngineFlags().followed_by(policy.values.get("ref_args", ()))
    # lm-eval renders a task file's templates with no sandbox.
    files = [f"the task {name}" for name in policy.values.get("tasks", ()) if is_task_file(name)]
    if named := dict.fromkeys([*code_to_run(flags), *code_to_run(ref_flags), *files]):
        raise QuantcheckError(
            f"{policy.path} sets {some(named)}, which can run code, and a policy that was only "
            f"found is not trusted with that. If it is yours, name it with {option}."
        )
