from quantcheck._checks.assessment import Assessment
from quantcheck._checks.toy.records import ToyRecord
from quantcheck._schema.problems import Problem


def was_measured(case):
    return case.of(ToyRecord).growth is not None


def assess(case, defects):
    growth = case.of(ToyRecord).growth
    if growth is None or growth < 2:
        return Assessment()
    message = f"The first layer's output is {growth:.1f} times the reference's."
    facts = {"growth": growth}
    return Assessment(
        [Problem("toy-grew", message, "Shrink it.", severity="warn", evidence=facts, sites=("0",))]
    )
