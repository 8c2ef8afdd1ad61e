"""Config and tokenizer changes that alter what the model computes."""

from quantcheck._checkpoint.function import changed_settings, drift_advice, function_settings
from quantcheck._diagnosis.case import Case
from quantcheck._schema.problems import Problem


def config_drift(case: Case) -> list[Problem]:
    if case.manifest is None:
        return []
    engines = (case.manifest.engine, case.measured.engine)
    changed = changed_settings(*(function_settings(engine.settings) for engine in engines))
    if not changed:
        return []
    message, fix = drift_advice(changed)
    evidence = {"settings": changed}
    return [Problem("config-drift", message, fix, evidence=evidence)]


def prompt_drift(case: Case, whose: str = "QUANT's") -> list[Problem]:
    changed = case.measured.reencoded_prompts
    if not changed:
        return []
    return [
        Problem(
            "prompt-drift",
            f"{whose} tokenizer or chat template encodes {len(changed)} of {len(case.prompts)} "
            "prompts differently from the reference's.",
            "Copy the tokenizer files and the chat template from the reference.",
            spoils_answers=True,
            evidence={"prompts": changed},
        )
    ]
