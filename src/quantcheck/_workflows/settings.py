"""A run's options: what the caller gave, on top of the policy file."""

import json
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from quantcheck._options import EngineFlags, Gate, Preset, engine_flags, preset_named
from quantcheck._policy import Policy, load_policy, require_users_own
from quantcheck._prompts.rows import Prompt
from quantcheck._prompts.sources import load_prompts

PathLike = str | os.PathLike[str]
_FLAG_NAMES = set(EngineFlags.model_fields) - {"extra"}
_PROMPT_PARTS = ("prompts_split", "prompts_column")
_SPELLED_APART = ("engine_args", "ref_args", "allow")


@dataclass(frozen=True, slots=True)
class Settings:
    # The policy's fields, with the caller's values in place of the file's.
    chosen: Policy
    # The fields that this command takes.
    names: tuple[str, ...]
    gate: Gate
    flags: EngineFlags
    ref_flags: EngineFlags

    @property
    def preset(self) -> Preset:
        return preset_named(self.chosen.preset or "standard", self.chosen.max_new_tokens)

    def prompts(self, preset: Preset) -> list[Prompt]:
        chosen = self.chosen
        return load_prompts(
            chosen.prompts,
            preset,
            split=chosen.prompts_split,
            column=chosen.prompts_column,
            chat_template_kwargs=chosen.chat_template_kwargs,
        )

    def all_for_reference(self, flags: Mapping[str, Any], words: str | Sequence[str]) -> "Settings":
        """For a run with no QUANT: the caller's engine flags apply to the reference, whole."""
        stated = {name: value for name, value in flags.items() if value is not None}
        both = engine_flags(**self.ref_flags.model_dump() | stated).followed_by(words)
        return replace(self, flags=EngineFlags(), ref_flags=both)

    def words(self) -> list[str]:
        """The options as a command line that needs no policy file."""
        words: list[str] = []
        for name in (it for it in self.names if it not in _SPELLED_APART):
            value, flag = getattr(self.chosen, name), "--" + name.replace("_", "-")
            if value is True:
                words.append(flag)
            elif value is not None and value is not False:
                words += [flag, _spelled(name, value)]
        words += [word for waiver in self.gate.allow for word in ("--allow", waiver)]
        if "ref_args" in self.names and self.ref_flags != self.flags.for_reference():
            words.append(f"--ref-args={shlex.join(self.ref_flags.shown())}")
        shown, named = self.flags.shown(), len(self.flags.argv()) - len(self.flags.extra)
        return [*words, *shown[:named], *(["--", *shown[named:]] if self.flags.extra else [])]


def policy_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Of a public function's arguments, those that a policy can set."""
    return {name: value for name, value in arguments.items() if name in Policy.model_fields}


def settle(
    config: PathLike | None,
    models: list[str],
    given: dict[str, Any],
    flags: Mapping[str, Any],
    *,
    takes_engine_flags: bool = True,
) -> Settings:
    """`given` has each option of the command that a policy can set, None or empty if left out."""
    policy = load_policy(config)
    if config is None and policy.path is not None:
        require_users_own(policy.path, models, "--config")
    if given.get("prompts") is not None:
        # These said which of the policy's own prompts to take.
        policy = policy.model_copy(update=dict.fromkeys(_PROMPT_PARTS))
    kept = {name: getattr(policy, name) for name in given}
    stated = {name: value for name, value in given.items() if value is not None}
    chosen = Policy(path=policy.path).model_copy(update=kept | stated)
    waivers = (given["allow"],) if isinstance(given["allow"], str) else tuple(given["allow"])
    budgets = ("max_kl", "max_kl_p99", "min_top1", "max_perplexity_ratio")
    gate = Gate(
        strict=bool(chosen.strict),
        allow=tuple(dict.fromkeys((*policy.allow, *waivers))),
        **{name: getattr(chosen, name) for name in budgets},
    )
    below = policy if takes_engine_flags else Policy()
    from_file = engine_flags(**below.model_dump(include=_FLAG_NAMES, exclude_none=True))
    on_top = {name: value for name, value in flags.items() if value is not None}
    both = engine_flags(**from_file.followed_by(below.engine_args).model_dump() | on_top)
    quant_flags = both.followed_by(given["engine_args"])
    ref_flags = quant_flags.for_reference().followed_by(below.ref_args)
    return Settings(
        chosen, tuple(given), gate, quant_flags, ref_flags.followed_by(given.get("ref_args", ()))
    )


def _spelled(name: str, value: Any) -> str:
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if name == "prompts":
        # They were passed from Python.
        return "YOUR-PROMPTS.jsonl"
    return json.dumps(dict(value)) if isinstance(value, Mapping) else str(value)
