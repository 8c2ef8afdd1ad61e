"""What a soak counted. No reply is kept, so it does not grow with the soak."""

from quantcheck._schema.measurements import Record
from quantcheck._schema.report import SoakCounts


class SoakRecord(Record, SoakCounts):
    # The start of the first reply that was garbage, and of the first that looped.
    first_garbage: str = ""
    first_loop: str = ""
    is_interrupted: bool = False

    @property
    def judged(self) -> int:
        """How many requests were seen to their end, or seen to go wrong."""
        return self.sent - self.cancelled - self.unanswered
