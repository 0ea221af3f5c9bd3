"""What a command adds to `Farm`: progress and output on the terminal, signals, and a status."""

import sys
import time
from collections.abc import Callable

from fsdispatch.cli import INTERRUPTED, SOME_FAILED
from fsdispatch.cli.options import FarmArguments
from fsdispatch.client.frontend import Frontend, JobState
from fsdispatch.client.job_run import JobRun
from fsdispatch.client.signals import Signals
from fsdispatch.client.submission import Submission
from fsdispatch.views import job_lines
from fsdispatch.views.reporter import QuietReporter, Reporter
from fsdispatch.views.text import is_terminal, route_messages, say


class Terminal(Frontend):
    signals: Signals

    def __init__(
        self, where: FarmArguments, *, quiet: bool = False, tag_output: bool = False
    ) -> None:
        self._tags_output = tag_output
        self._is_quiet = quiet
        self.signals = Signals()
        self._farm_options = job_lines.farm_options(where.flags, where.key_file)
        self._has_failures = False
        route_messages(say)

    @property
    def exit_status(self) -> int:
        if self.signals.interrupted:
            return INTERRUPTED
        return SOME_FAILED if self._has_failures else 0

    def say(self, text: str) -> None:
        say(text)

    def observe(self, run: JobRun) -> None:
        if self._is_quiet:
            reporter: Reporter = QuietReporter(run.session)
        elif is_terminal(sys.stderr):
            from fsdispatch.views.console import LiveConsole  # It is slow to import.

            reporter = LiveConsole(run.session)
        else:
            reporter = Reporter(run.session)
        reporter.attach(run)
        run.on_output, run.tags_output = reporter.write, self._tags_output

    def stay(self, work: Callable[[], object]) -> None:
        self.signals.run(work)

    def conclude(self, run: JobRun) -> None:
        seconds = time.monotonic() - run.began
        for job in run.jobs():
            outcome, *advice = job_lines.summary(run.session, job, seconds, self._farm_options)
            for line in advice if self._is_quiet and run.has_gone_well else [outcome, *advice]:
                run.connection.say(line)
        self._has_failures = not run.has_gone_well

    def submitted(self, job: JobState | None, submission: Submission) -> None:
        for line in job_lines.opening_lines(job, submission):
            say(line)
