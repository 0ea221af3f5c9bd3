"""The one place where a `Farm` acts differently for a Python program and for a command."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from fsdispatch.core.job import JobState as JobState
from fsdispatch.errors import FarmError

if TYPE_CHECKING:
    from fsdispatch.client.job_run import JobRun
    from fsdispatch.client.signals import Signals
    from fsdispatch.client.submission import Submission


class Frontend:
    """The default frontend is for a Python program, so it prints nothing and takes no signal."""

    signals: Signals | None = None

    def say(self, text: str) -> None:
        logging.getLogger("fsdispatch").info(text)

    def observe(self, run: JobRun) -> None:
        """Prepare to show the progress of a run that is about to start."""

    def stay(self, work: Callable[[], object]) -> None:
        """Do work that lasts until a job ends or the user stops it."""
        work()

    def conclude(self, run: JobRun) -> None:
        """Tell the user how the jobs of a run have ended."""

    def submitted(self, job: JobState | None, submission: Submission) -> None:
        """Tell the user that a job's inputs are stored, and which files were left out."""


class Unanswered(FarmError):
    """A job is stored in the farm, but no master has given it a number yet."""
