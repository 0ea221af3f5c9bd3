"""The one record that answers each request of a client."""

from msgspec import structs

from fsdispatch.core import messages, ranges, records
from fsdispatch.core.job import JobState
from fsdispatch.core.lookup import job_named, job_to_resume
from fsdispatch.core.messages import AnyRequest, Batch, Control, Submit
from fsdispatch.core.spec import ONLY_ONCE, Location
from fsdispatch.core.state import State


def answer(
    state: State, feed: str, at: Location, request: AnyRequest, present: set[str]
) -> records.FromFeed | JobState:
    """The record that answers a request, or a job if the answer takes reading that job's inputs.

    In that case the caller matches the batch to the job's known tasks.
    `present` holds the feeds whose clients are still there.
    """
    job = state.job_of(feed)
    # Once the same command has been typed again, the newer listing is the one that counts.
    lists = job is not None and (job.feed == feed or job.promises is not None)
    match request:
        case Submit():
            return _open(state, feed, request, present)
        case Batch() if job and lists and request.inputs:
            if job.spec.options.at_most_once and any(link.retries for link in request.links):
                return records.Answered(refusal=ONLY_ONCE)
            is_known = job.listing_start or (job.complete and job.spec.source == "folder")
            if is_known or state.earlier_jobs_beside_files(job):
                return job
            tasks = [(len(job.tasks), len(job.tasks) + len(request.inputs))]
            return records.TasksListed(job=job.number, at=at, tasks=tasks, links=request.links)
        case messages.Listed() if job and lists:
            return records.ListingClosed(job=job.number)
        case Control():
            return _control(state, feed, request, present)
        case messages.Hold() if job:
            return records.PromiseHeld(job=job.number, hold=request)
        case messages.Put() | messages.Seek() | messages.Withdraw() | messages.Settle():
            return records.SpaceUsed(request=request)
    return records.Answered()


def _open(state: State, feed: str, request: Submit, present: set[str]) -> records.FromFeed:
    spec = request.spec
    job = state.jobs.get(request.job) if request.job else job_to_resume(state, spec, present)
    if request.job and not (job and state.is_due_to_start(job)):
        return records.Answered()
    if job and len(job.tasks) and spec.results == "farm" != job.spec.results and not spec.later:
        job = None  # The folder that holds its results has become read-only.
    after = []
    for name in spec.options.after:
        earlier = job_named(state, name)
        if earlier is None:
            return records.Answered(
                refusal=f"--after names no job: {name}. `fsdispatch status` lists the jobs."
            )
        if job and earlier.number >= job.number:
            job = None  # A job waits only for older ones, which rules out cycles.
        after.append(earlier.number)
    if job is None:
        return records.JobOpened(job=state.last_job + 1, token=feed, spec=spec, after=after)
    if len(job.tasks):
        spec = structs.replace(spec, results=job.spec.results)
    outdated = sorted(request.outdated.get(job.number, []))
    return records.JobOpened(
        job=job.number, token=job.token, spec=spec, after=after, outdated=outdated
    )


def _control(state: State, feed: str, control: Control, present: set[str]) -> records.FromFeed:
    job = state.job_of(feed) if control.job is None else state.jobs.get(control.job)
    if job is None:
        return records.Answered(refusal=f"There is no job {control.job}." if control.job else "")
    if control.verb in ("start", "decline"):
        # Another client may have listed the job's inputs since, or started it.
        is_own_listing = control.tasks is not None or control.verb == "decline" or job.feed == feed
        if not (state.is_due_to_start(job) and is_own_listing):
            return records.Answered()
    interrupts_own = control.verb in ("interrupt", "abort") and control.job is None
    if interrupts_own and any(other != feed and other in present for other in job.feeds):
        return records.Answered()  # The same command still runs elsewhere.
    if control.calls is not None and (promises := job.promises):
        found = (promises.task_of_call(feed, serial) for serial in ranges.each(control.calls))
        tasks = ranges.of(sorted(task for task in found if task is not None))
        control = Control(control.verb, tasks=tasks)
    return records.Controlled(job=job.number, control=control)
