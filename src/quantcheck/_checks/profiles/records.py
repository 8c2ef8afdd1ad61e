"""What the files show of tensors that no probe reaches."""

from quantcheck._schema.measurements import ProbeScore, Record


class AuxiliaryScore(Record):
    """A projection that no prompt ran, dequantized from these tensors."""

    tensors: list[str]
    score: ProbeScore


class ProfilesRecord(Record):
    # Each expert's projections. A pair that smoothing has tied goes by its expert's site.
    expert_files: dict[str, ProbeScore] = {}
    auxiliary: dict[str, AuxiliaryScore] = {}


class TensorChanges(Record):
    """The tensors that the engine's run did not measure, against the reference's."""

    unchanged: list[str] = []
    # The relative change of each other tensor that could be compared.
    changed: dict[str, float] = {}
