"""What a soak counted. No reply is kept, so it does not grow with the soak."""

from quantcheck._schema.measurements import Record


class SoakRecord(Record):
    # The report's `soak` says what these are.
    asked: int = 0
    sent: int = 0
    cancelled: int = 0
    unanswered: int = 0
    garbage: int = 0
    errors: int = 0
    loops: int = 0
    control: int = 0
    control_loops: int = 0
    saved: str | None = None
    # The start of the first reply that was garbage, and of the first that looped.
    first_garbage: str = ""
    first_loop: str = ""
    is_interrupted: bool = False

    @property
    def judged(self) -> int:
        """How many requests were seen to their end, or seen to go wrong."""
        return self.sent - self.cancelled - self.unanswered
