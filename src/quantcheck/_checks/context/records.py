"""What a model's recall was measured by, where no reference scores the same text."""

from quantcheck._schema.measurements import Record, TokenScores
from quantcheck._schema.report import Recall


class ContextRecord(Record):
    # The passphrase document, scored by the model alone.
    own_scores: list[TokenScores] = []
    # Whether a server wrote each passphrase.
    generated: list[Recall] = []
