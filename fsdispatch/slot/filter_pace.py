"""How long to wait for a filter, judged from how long its recent answers took."""

from collections import deque

WORK_PER_COST = 20  # New starts, and pauses too, may each add one part to this many parts of work.
_TIMER_SECONDS = 0.001  # No timer is shorter, so a filter this quick does not wait within a line.
_FIRST_PAUSES_SECONDS = 1.0
_FIRST_GUESS_SECONDS = 0.05
_ANSWERS_KEPT = 15
_STAGE_SECONDS = 0.0003  # In this time, a stage of a pipeline can go on from one print to the next.
_MAX_OWED_PAUSES = 30


class Pace:
    """Plans the pauses between lines, in which an extra line shows.

    A filter that prints two lines splits its usual time between them, so one of them nearly always
    comes early. Such an answer is followed by a pause. Others are too, while time can be spared.
    """

    def __init__(self) -> None:
        self.usual = _FIRST_GUESS_SECONDS  # An answer takes this long from the end of its line.
        self._recent: deque[float] = deque(maxlen=_ANSWERS_KEPT)
        self._waits: deque[float] = deque(maxlen=_ANSWERS_KEPT)  # These may include a start.
        self._spare_seconds = _FIRST_PAUSES_SECONDS

    @property
    def longest(self) -> float:
        return max(self._waits, default=0.0)

    def note(self, seconds: float, *, is_first: bool = False) -> None:
        """Record an answer. The first of a run may have waited for the filter to start."""
        self._waits.append(seconds)
        self._spare_seconds += seconds / WORK_PER_COST
        if not self._recent:  # The very first answer may be early too.
            self._recent.append(self.usual)
        self._recent.append(min(seconds, self.usual) if is_first else seconds)
        self.usual = sorted(self._recent)[len(self._recent) // 2]

    def take_pause(self, *, has_stages: bool) -> float:
        """Return how long to listen after the latest answer, and count that time as spent."""
        pause = 2 * self.usual
        # The earlier the answer, the more time that cannot be spared may go into its pause.
        owed_pauses = min(self.usual / max(self._recent[-1], 1e-6) - 2, _MAX_OWED_PAUSES)
        if self.usual < _TIMER_SECONDS or self._spare_seconds + owed_pauses * pause < 0:
            pause = 0.0
        self._spare_seconds -= pause
        return pause + _STAGE_SECONDS * has_stages
