"""How far a loop has come, and how long the rest may take."""

from collections.abc import Sequence
from time import monotonic

_FEWEST_SECONDS = 2
#: The first item often loads or compiles. It is used alone only if it is this share of the work.
_TELLING_SHARE = 0.1


class Count:
    """The state of one call of ``track``."""

    def __init__(self, total: int, unit: str, weights: Sequence[float] | None) -> None:
        if weights is not None and len(weights) != total:
            raise ValueError(f"there are {len(weights)} weights for {total} items")
        self.done, self.total, self._unit, self._weights = 0, total, unit, weights
        self._work, self._work_done = total if weights is None else sum(weights), 0.0
        self.started = self._advanced = monotonic()
        #: The time and the work done from which the pace is measured.
        self._base = self.started, 0.0

    def __str__(self) -> str:
        return f"{self.done:,} of {self.total:,} {self._unit}".rstrip()

    @property
    def share(self) -> float:
        return self._work_done / self._work if self._work else 0

    def advance(self) -> None:
        if self.done == 1:
            self._base = self._advanced, self._work_done
        self._work_done += self._weight(self.done)
        self._advanced = monotonic()
        self.done += 1

    def time_left(self) -> str:
        """Such as "about 3 min left". Empty while there is nothing to base it on."""
        seconds, work = self._advanced - self._base[0], self._work_done - self._base[1]
        too_early = self.done == 1 and self.share < _TELLING_SHARE
        if too_early or seconds < _FEWEST_SECONDS or work <= 0:
            return ""
        pace = seconds / work
        spent = min(monotonic() - self._advanced, pace * self._weight(self.done))
        left = pace * (self._work - self._work_done) - spent
        if left < 2.5:
            return ""
        if left < 57.5:
            return f"about {5 * round(left / 5)} s left"
        hours, minutes = divmod(max(round(left / 60), 1), 60)
        return f"about {f'{hours} h ' * bool(hours)}{minutes} min left"

    def _weight(self, index: int) -> float:
        return 1 if self._weights is None else sum(self._weights[index : index + 1])
