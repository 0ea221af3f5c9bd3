"""The report and the notifications that a run may be asked for. Each is imported only if it is."""

from fsdispatch.client.job_run import JobRun
from fsdispatch.errors import FarmError


def check_hooks(notify: str | None, report: str | None, *, stays: bool = True) -> None:
    if not isinstance(notify, str | None):
        raise TypeError(f"notify must be a shell command, but got {notify!r}.")
    if notify is not None and not notify.strip():
        raise FarmError("--notify is empty. Give it the command to run.")
    if notify and not stays:
        raise FarmError(
            "--notify runs on this machine, so `submit` must stay for it. "
            "Add --wait, or give --notify to the master."
        )
    if report is not None:
        from fsdispatch.views.report.writing import form_of

        form_of(report)


def add_hooks(run: JobRun, notify: str | None, report: str | None, *, all_jobs: bool) -> None:
    if report:
        from fsdispatch.views.report.writing import ReportWriter

        run.observers.append(ReportWriter(run.session.farm, report))
    if notify:
        from fsdispatch.views.notifier import Notifier

        run.observers.append(Notifier(run.session, notify, all_jobs=all_jobs))
