"""Decides whether a slot must stop its own task, because memory is about to run out.

Each slot posts what its task uses, and all apply the same rule. So one task is stopped at a time,
without the help of the slave's loop, which may hang on the share.
"""

from math import inf

from fsdispatch.slot.board import Board
from fsdispatch.system import process_memory

FULL_SHARE = 0.95  # A batch system kills the whole slave once it reaches what it offers.
WORTH_STOPPING_MB = 64  # Stopping a smaller task would not relieve the machine.
_RESERVE_SHARE, _LEAST_RESERVE_MB, _MOST_RESERVE_MB = 0.03, 128, 1024


def why_stop(board: Board, slot: int, used_mb: float, booked_mb: int, offered_mb: int) -> str:
    """Post the task's memory. Return the shortage for which it must be stopped, if there is one."""
    board.post(slot, used_mb, used_mb - booked_mb)
    notices = board.notices()
    total_mb = sum(notice.used_mb for notice in notices.values())
    ranked = sorted(notices, key=lambda each: -notices[each].excess_mb)
    large = [each for each in ranked if notices[each].used_mb >= WORTH_STOPPING_MB]
    if 0 < FULL_SHARE * offered_mb < total_mb and ranked[:1] == [slot] and used_mb > booked_mb:
        why = f"its slave's tasks had {total_mb:,.0f} MB of the {offered_mb:,} MB that it offers"
    elif large[:1] == [slot] and (free_mb := _scarce_memory_mb()) is not None:
        why = f"its machine had only {free_mb:,} MB left"
    else:
        return ""
    board.post(slot, used_mb, inf)  # No other task is stopped until this one is gone.
    return why


def _scarce_memory_mb() -> int | None:
    """Return the machine's free memory, if that is less than it should keep in reserve."""
    free_mb, total_mb = process_memory.free_and_total_mb()
    reserve_mb = min(max(_RESERVE_SHARE * total_mb, _LEAST_RESERVE_MB), _MOST_RESERVE_MB)
    return free_mb if free_mb < reserve_mb else None
