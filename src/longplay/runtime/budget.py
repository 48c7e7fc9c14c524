"""A limit on a job's wall-clock time."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class TimeBudget:
    """A deadline on the monotonic clock. Without one, step counts limit training and a seed determines the model."""

    deadline: float = math.inf
    total_seconds: float = math.inf  # the duration at creation

    @classmethod
    def from_seconds(cls, seconds: float | None) -> TimeBudget:
        """Returns a budget that expires `seconds` from now, or an unlimited one if `seconds` is None."""
        if seconds is None:
            return cls()
        return cls(time.monotonic() + seconds, seconds)

    @property
    def remaining_seconds(self) -> float:
        """The time until the deadline, which is negative once it has passed."""
        return self.deadline - time.monotonic()

    def allocate_fraction(self, fraction: float) -> TimeBudget:
        """Returns a budget for `fraction` of the remaining time."""
        return TimeBudget.from_seconds(fraction * self.remaining_seconds)

    def subtract_seconds(self, seconds: float) -> TimeBudget:
        """Returns a budget whose deadline is `seconds` earlier, and whose `total_seconds` is infinite."""
        return TimeBudget(self.deadline - seconds)

    def __reduce__(self) -> tuple[Callable[[float], TimeBudget], tuple[float]]:
        """Pickles the remaining time, because another machine's monotonic clock has a different origin."""
        return TimeBudget.from_seconds, (self.remaining_seconds,)
