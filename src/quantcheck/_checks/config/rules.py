"""Config and tokenizer changes that alter what the model computes."""

from dataclasses import replace

from quantcheck._checkpoint.files import text_config
from quantcheck._checkpoint.model_settings import (
    changed_settings,
    drift_advice,
    flagged_drift,
    function_settings,
)
from quantcheck._checks.case import Case, once_per_case
from quantcheck._checks.config.unquantized import nothing_quantized
from quantcheck._options import roles
from quantcheck._options.flags import EngineFlags
from quantcheck._schema.problems import Problem


def defects(case: Case, earlier: list[Problem]) -> list[Problem]:
    return [*nothing_quantized(case), *config_drift(case)]


@once_per_case
def config_drift(case: Case) -> list[Problem]:
    """Report the model settings that differ from the reference's, in the config or by a flag."""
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
    """Blame norm defects on config drift if the norm epsilon has drifted.

    A norm computes with its epsilon, so its weights are then not at fault.
    """
    causes = (
        drift for drift in drifted if any("norm_eps" in key for key in drift.evidence["settings"])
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
