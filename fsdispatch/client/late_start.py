"""Starting a job that runs after others, whose inputs are listed and judged only then.

The job's own command does so if it has stayed. Otherwise the process of the master does, as one
more client. Until that has been done no task starts, so after a crash the next master does it.
"""

from contextlib import closing, suppress

from msgspec import structs

from fsdispatch.client.resuming import Resumption
from fsdispatch.core.job import JobState
from fsdispatch.core.messages import Batch, Control, Listed, Submit
from fsdispatch.core.spec import Listing
from fsdispatch.errors import FarmError
from fsdispatch.inputs.job_source import JobRequest, JobSource
from fsdispatch.share.farm import FarmFolder
from fsdispatch.share.packs import Store
from fsdispatch.share.session import Session

ANSWER_SECONDS = 60.0


def start_late(
    session: Session, resumption: Resumption, source: JobSource | None, *, knows_variables: bool
) -> int:
    """List the inputs again if there is a `source`. Return the serial of the last request."""
    job, spec = resumption.job, resumption.job.spec
    if source:
        source.require_inputs()
        spec = source.respecified(session.farm, spec)
    resumption.judge(session.state, session.store, spec, source, knows_variables=knows_variables)
    if source is None:
        return session.send(Control("start", job.number, resumption.outdated))
    spec = structs.replace(spec, options=structs.replace(spec.options, after=_numbers(job)))
    session.send(Submit(spec, {job.number: resumption.outdated}, job.number))
    for batch in source.batches():
        session.send(batch)
    return session.send(Listed(), Control("start", job.number))


def start_for_submitter(folder: FarmFolder, number: int) -> None:
    """Start a job whose command has left. Whatever stands in the way is noted in the job."""
    session = Session(folder)
    with suppress(FarmError, OSError), closing(session):
        session.start()
        session.wait_until(lambda: session.has_caught_up)
        with session.changed:
            job = session.state.jobs.get(number)
            if job is None or not session.state.is_due_to_start(job):
                return
            resumption = Resumption(job)
        try:
            source = _source_of(session.store, job)
            serial = start_late(session, resumption, source, knows_variables=False)
        except FarmError as error:
            serial = session.send(Control("decline", number, reason=str(error)))
        session.await_answer(serial, ANSWER_SECONDS)


def _numbers(job: JobState) -> tuple[str, ...]:
    return tuple(map(str, job.after))  # By now, a name may stand for a newer job.


def _source_of(store: Store, job: JobState) -> JobSource | None:
    spec, farm, listing = job.spec, store.farm, job.spec.later or Listing()
    if spec.path is None:
        return None
    path, program = farm.find(spec.path), {"command": "command", "filter": "filter"}
    how = {program.get(spec.action, "interpreter"): spec.command or None}
    request = JobRequest(
        inputs=[] if spec.source == "table" else [path],
        table=path if spec.source == "table" else None,
        table_has=listing.table_has,
        globs=listing.globs,
        recursive=listing.recursive,
        null=listing.null,
        pipe=spec.source == "chunks",
        block_bytes=listing.block_bytes,
        lines=listing.lines,
        per_task=listing.per_task,
        preload=spec.preload,
        depends=spec.depends,
        creates=spec.creates,
        command=how.get("command"),
        filter=how.get("filter"),
        interpreter=how.get("interpreter"),
    )
    source = JobSource(request, farm.find(spec.cwd))
    if not farm.key_file:
        return source
    # With a key, only what the submitter saw may run. Anyone may have written the files since.
    submitted = [_content(store.batch(inputs.at)) for inputs in job.listing]
    Resumption(job).leave_out_late_products(store, source)
    if list(map(_content, source.batches())) != submitted:
        raise FarmError(
            "its inputs have changed since it was submitted, and this farm has a key. "
            "Type its command again."
        )
    return None


def _content(batch: Batch) -> tuple[list[bytes], list[str]]:
    return batch.inputs, batch.files
