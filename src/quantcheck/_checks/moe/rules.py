"""Whether the experts were measured. Their faults are grouped with the probes' (`faults.py`)."""

from quantcheck._checks.case import Case
from quantcheck._checks.moe.records import MoERecord


def was_measured(case: Case) -> bool:
    record = case.of(MoERecord)
    return bool(record.expert_probes and record.routing)
