"""What was measured of routed experts in the engine."""

from quantcheck._schema.measurements import Deviation, Record


class Routing(Record):
    layer: int
    experts: int
    agreement: float
    unreached: list[int]


class MoERecord(Record):
    expert_probes: dict[str, Deviation] = {}
    routing: list[Routing] = []
