"""A saved report under another gate."""

from typing import Any

from quantcheck._diagnosis.checks import completed
from quantcheck._diagnosis.gating import stored_gate, under_gate
from quantcheck._errors import QuantcheckError
from quantcheck._options.declared import Budgets, JudgeOptions
from quantcheck._options.gate import gate_of
from quantcheck._options.option import flag, options_of, stated
from quantcheck._schema.report import Results


def rejudged(
    results: Results, given: JudgeOptions, values: dict[str, Any], baseline: Results | None
) -> Results:
    """`values` is `given` on top of the policy, and `baseline` the report that they name."""
    run = results.run
    kept = {} if given.fresh else stored_gate(run)
    if later := kept.keys() - {*options_of(Budgets), "strict", "allow"}:
        raise QuantcheckError(
            f"It was judged with {flag(min(later))}, which this release does not have. Upgrade "
            "quantcheck, or pass --fresh."
        )
    values = kept | values | {"allow": (*(() if given.fresh else run.allow), *values["allow"])}
    if results.command != "compare":
        if asked := stated(given, Budgets):
            raise QuantcheckError(
                f"{flag(next(iter(asked)))} needs a report from `compare`, and this is from "
                f"`{results.command}`."
            )
        values, baseline = {name: values.get(name) for name in ("strict", "allow")}, None
    if baseline is not None and results.logits and run.reference:
        from quantcheck._diagnosis.baseline import require_comparable  # It imports SciPy.

        is_answered = results.logits.kl_answers is not None
        length = run.prompts.get("max_new_tokens") if is_answered else None
        digests = {it.digest for it in results.prompts if it.digest}
        require_comparable(baseline, run.reference, digests, length)
    known = {it.name for it in results.checks}
    absent = completed({}, results.command, run.engine, "the release that ran it had no such check")
    checks = [*results.checks, *(it for it in absent if it.name not in known)]
    return under_gate(results.model_copy(update={"checks": checks}), gate_of(values), baseline)
