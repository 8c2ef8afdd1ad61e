"""Config and tokenizer changes that alter what the model computes."""

from dataclasses import replace

from quantcheck._checkpoint.files import text_config
from quantcheck._checkpoint.function import (
    changed_settings,
    drift_advice,
    flagged_drift,
    function_settings,
)
from quantcheck._checks.case import Case
from quantcheck._lint.flags import blaming
from quantcheck._options import roles
from quantcheck._options.flags import EngineFlags
from quantcheck._schema.problems import Problem


def config_drift(case: Case) -> list[Problem]:
    if case.manifest is None:
        return []
    engines = (case.manifest.engine, case.measured.engine)
    changed = changed_settings(*(function_settings(engine.settings) for engine in engines))
    if case.flags.is_on("--disable-sliding-window"):
        # vLLM cuts the context to the window instead.
        changed.pop("sliding_window", None)
    flagged = {key: sides for key, sides in changed.items() if _is_flagged(key, case.flags)}
    problems = []
    if own := {key: sides for key, sides in changed.items() if key not in flagged}:
        problems.append(Problem("config-drift", *drift_advice(own), evidence={"settings": own}))
    if flagged:
        problems.append(flagged_drift(flagged, case.flags.only(roles.CONFIG).names))
    return problems


def with_epsilon_blamed(defects: list[Problem], drifted: list[Problem]) -> list[Problem]:
    """A norm computes with its epsilon, so if that has drifted, its weights are not to blame."""
    causes = (
        drift for drift in drifted if any("norm_eps" in k for k in drift.evidence["settings"])
    )
    if (cause := next(causes, None)) is None:
        return defects
    return [
        replace(defect, blame=cause.blamed, fix=cause.fix)
        if defect.evidence.get("fault") == "norm"
        else defect
        for defect in defects
    ]


def _is_flagged(key: str, flags: EngineFlags) -> bool:
    """Whether a flag gave this setting. transformers keeps RoPE's under several names."""
    overrides = flags.extra_object("--hf-overrides")
    given = {*overrides, *text_config(overrides)}
    if key.startswith(("rope_parameters", "rope_scaling")):
        names = {"rope_parameters", "rope_scaling", key.rpartition(".")[2]}
    else:
        names = {key.partition(".")[0]}
    return "--hf-config-path" in flags.names or bool(names & given)


def prompt_drift(case: Case, whose: str = "QUANT's") -> list[Problem]:
    changed = case.measured.reencoded_prompts
    if not changed:
        return []
    drift = Problem(
        "prompt-drift",
        f"{whose} tokenizer or chat template encodes {len(changed)} of {len(case.prompts)} "
        "prompts differently from the reference's.",
        "Copy the tokenizer files and the chat template from the reference.",
        spoils_answers=True,
        evidence={"prompts": changed},
    )
    elsewhere = case.flags.only(roles.TOKENIZER)
    return [blaming(drift, elsewhere) if elsewhere.names else drift]
