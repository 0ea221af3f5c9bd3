"""`--report` and `--notify`: how a command's news reaches people who are not at its terminal."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from fsdispatch.core.records import Record
from fsdispatch.errors import FarmError
from fsdispatch.inputs.job_source import JobSource
from fsdispatch.share.session import Session

if TYPE_CHECKING:
    from fsdispatch.cli.notifying import Notifier
    from fsdispatch.cli.reporting import ReportKeeper


def check_options(given: dict[str, Any]) -> None:
    """Before anything is made or submitted."""
    if given["notify"] is not None and not given["notify"].strip():
        raise FarmError("--notify is empty. Give it the command to run.")
    if given["notify"] and not given.get("wait", True):
        raise FarmError(
            "--notify runs on this machine, so `submit` must stay for it. "
            "Add --wait, or give --notify to the master."
        )
    if given.get("report") is not None:
        from fsdispatch.cli.reporting import form_of

        form_of(given["report"])


def check_report_is_no_input(given: dict[str, Any], source: JobSource) -> None:
    takes_every_file = source.scan and source.action != "script" and not source.request.globs
    if given.get("report") and takes_every_file:
        tasks, folder = Path(str(source.path)).resolve(), Path(given["report"]).parent.resolve()
        if folder == tasks or (source.request.recursive and folder.is_relative_to(tasks)):
            raise FarmError(
                f"The report would become a task of {source.path}. Put it in another folder."
            )


class Outlets:
    """Make it before the session starts. What was not asked for is not even imported."""

    def __init__(self, session: Session, given: dict[str, Any], *, all_jobs: bool = False) -> None:
        self._notifier: Notifier | None = None
        self._keeper: ReportKeeper | None = None
        if given.get("notify"):
            from fsdispatch.cli import notifying

            self._notifier = notifying.Notifier(session, given["notify"], all_jobs=all_jobs)
        if given.get("report"):
            from fsdispatch.cli import reporting

            self._keeper = reporting.ReportKeeper(session.farm, given["report"])

    def note(self, record: Record) -> None:
        if self._notifier:
            self._notifier.note(record)

    def begin(self) -> None:
        """Once the session has started, and before this command changes anything."""
        if self._notifier:
            self._notifier.begin()
        if self._keeper:
            self._keeper.start()

    def tick(self) -> None:
        if self._notifier:
            self._notifier.tick()
        if self._keeper:
            self._keeper.check()

    def finish(self) -> None:
        for outlet in (self._keeper, self._notifier):
            if outlet and outlet.ident is not None:
                outlet.finish()
