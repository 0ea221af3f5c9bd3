"""`clean`."""

from collections.abc import Sequence

from fsdispatch.cli import SOME_FAILED
from fsdispatch.cli.supervision import route_messages
from fsdispatch.client import lookup
from fsdispatch.client.clean import Cleaning
from fsdispatch.core.job import JobState
from fsdispatch.errors import FarmError
from fsdispatch.share.locate import open_farm
from fsdispatch.views.text import escape_controls, plural, print_line, say, size


def clean(
    flags: str | None, key_file: str | None, names: Sequence[str], everything: bool, dry_run: bool
) -> int:
    if names and everything:
        raise FarmError("Name the jobs to remove, or give --all, but not both.")
    route_messages(say)
    preview = (lambda path: print_line(escape_controls(path, 4096))) if dry_run else None
    cleaning = Cleaning(open_farm(flags, key_file), preview)
    jobs = _choose(cleaning, names, everything=everything)
    cleaning.run(jobs)

    deleter, status = cleaning.deleter, 0
    for job in reversed(jobs):
        what = f"job {job.number} ({escape_controls(job.spec.name)})"
        if dry_run or job.number not in cleaning.garbage_scan.state.jobs:
            is_workflow = job.spec.is_workflow
            fate = ", but not its steps' .results folder" if is_workflow else " and its results"
            say(f"{'Would remove' if dry_run else 'Removed'} {what}{fate}.")
        else:
            say(f"Kept {what}: it has been started again.")
            status = SOME_FAILED
    gains = [f"{size(deleter.bytes)} in {plural(deleter.files, 'file')}"] if deleter.files else []
    if cleaning.ledger_bytes_freed:
        gains.append(f"{size(cleaning.ledger_bytes_freed)} of the ledger")
    if gains:
        say(f"{'Would free' if dry_run else 'Freed'} {' and '.join(gains)}.")
    elif not jobs and not deleter.errors:
        say("There are no leftovers.")
    if cleaning.garbage_scan.state.jobs and not (names or everything):
        say("Every result is kept. To remove those too, name their jobs or give --all.")
    if deleter.errors:
        path, error = next(iter(deleter.errors.items()))
        say(
            f"{plural(len(deleter.errors), 'file')} could not be removed, "
            f"such as {escape_controls(path)}: "
            f"{error.strerror}. Check that you may write there, and run `fsdispatch clean` again."
        )
        status = SOME_FAILED
    return status


def _choose(cleaning: Cleaning, names: Sequence[str], *, everything: bool) -> list[JobState]:
    """Newest first, since a job can wait only for an older one."""
    state = cleaning.garbage_scan.state
    asked = state.jobs.values() if everything else {lookup.find_job(state, n) for n in names}
    going: list[JobState] = []
    for job in sorted(asked, key=lambda job: -job.number):
        if not (reason := cleaning.reason_to_keep(job, going)):
            going.append(job)
        elif everything:
            say(f"Kept job {job.number} ({escape_controls(job.spec.name)}): {reason}.")
        else:
            raise FarmError(f"Job {job.number} cannot be removed: {reason}.")
    return going
