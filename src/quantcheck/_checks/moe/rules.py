"""Whether the experts were measured. Their faults are grouped with the probes' (`faults.py`)."""

from quantcheck._checks.case import Case
from quantcheck._checks.moe.records import MoERecord


def was_measured(case: Case) -> bool:
    return bool(case.of(MoERecord).expert_probes and case.of(MoERecord).routing)
