"""How the records that answer clients' requests change the state."""

from msgspec import structs

from fsdispatch.core import attempts, ranges, records
from fsdispatch.core.job import JobState
from fsdispatch.core.messages import AttemptId, Link, Seek
from fsdispatch.core.state_base import Feed, StateBase, Submission
from fsdispatch.core.tasks import CANCELLED, DONE, FAILED, HELD, REFUSED, WAITING


def advance_feed(state: StateBase, record: records.FromFeed, job: JobState | None) -> bool:
    """Count the request as answered. Returns False if it builds on a record that was lost."""
    feed = state.feeds.get(record.feed) or state.feeds.setdefault(record.feed, Feed())
    if record.serial != feed.serial + 1:
        return False
    if job is None and hasattr(record, "job") and not isinstance(record, records.JobOpened):
        return False
    if isinstance(record, records.TasksListed) and job and not job.follows_on(record):
        return False
    feed.serial, feed.end, feed.closed = record.serial, record.end, None
    return True


def answered(state: StateBase, record: records.Answered) -> None:
    feed = state.feeds[record.feed]
    feed.refusal = feed.refusal or record.refusal


def feed_closed(state: StateBase, record: records.FeedClosed) -> None:
    feed = state.feeds.setdefault(record.feed, Feed())
    feed.closed = record
    feed.closings += 1
    state.spaces.close_feed(record.feed)
    if (job := state.job_of(record.feed)) and job.promises:
        job.promises.let_go_of_all(record.feed)


def job_opened(state: StateBase, record: records.JobOpened) -> None:
    job = state.jobs.get(record.job)
    if job is None:
        job = state.jobs[record.job] = JobState(record)
    else:
        job.reopen(record)
    state.submission_count += 1
    host = state.term.host if state.term else ""
    state.submissions[job.token] = Submission(state.submission_count, host, record.time, set())
    job.feeds.append(record.feed)
    job.worked_seconds_before = state.losses.worked_seconds
    awaited = state.prerequisites(job)
    while awaited:
        if record.feed not in (earlier := awaited.pop()).followers:
            earlier.followers.add(record.feed)
            awaited += state.prerequisites(earlier)
    state.feeds[record.feed].job = job.number
    state.last_job = max(state.last_job, job.number)
    state.latest = state.active[job.number] = job


def tasks_listed(state: StateBase, job: JobState, record: records.TasksListed) -> None:
    size_if_all_new = len(job.tasks) + ranges.count(record.tasks)
    job.add_batch(record.at, record.tasks)
    state.submissions[job.token].behind.update(record.behind)
    if len(job.tasks) < size_if_all_new:
        _list_again(state, job, record)
    if job.promises:
        job.promises.add_calls(record.feed, ranges.unpacked(record.tasks), record.links)
    elif record.links or len(job.groups.all) > 1:
        _set_needs(job, record)
    if job.cancelled:
        attempts.cancel(state, job, record.tasks)


def _set_needs(job: JobState, record: records.TasksListed) -> None:
    """Give each task the needs of its latest listing. One that a slave holds keeps its booking."""
    links, plain = {link.position: link for link in record.links}, Link(0)
    for position, task in enumerate(ranges.each(record.tasks)):
        if task >= 0 and job.tasks[task] != HELD:
            job.tasks.set_needs(task, links.get(position, plain))


def _list_again(state: StateBase, job: JobState, record: records.TasksListed) -> None:
    tasks = job.tasks
    done, held = tasks.count(DONE), tasks.count(HELD)
    tasks.relist(record.tasks)
    attempts.revoke(state, job, tasks.find(HELD, within=record.rerun))
    job.reset(record.rerun, have_changed=True)
    again = tasks.find(FAILED, CANCELLED, REFUSED, within=record.tasks)
    if job.spec.options.at_most_once:  # Only `retry` runs again what was lost midway.
        lost = (t for t in job.failures if job.earlier[t] and not job.completion_of(t))
        again = ranges.split(again, ranges.of(sorted(lost)))[1]
    job.reset(ranges.compact(list(ranges.each(again))))
    if not job.complete:
        job.kept += tasks.count(DONE) - done
        job.adopted += tasks.count(HELD) - held


def listing_closed(state: StateBase, job: JobState, _: records.ListingClosed) -> None:
    job.complete = True
    removed = job.tasks.find(HELD, listed=False)
    attempts.revoke(state, job, removed)
    job.tasks.move(removed, WAITING)


def controlled(state: StateBase, job: JobState, record: records.Controlled) -> None:
    control = record.control
    match control.verb:
        case "cancel":
            job.cancelled = job.cancelled or control.tasks is None
            attempts.cancel(state, job, control.tasks)
        case "retry":
            job.paused, job.cancelled = "", False
            job.retry_count += 1
            states = (FAILED,) if control.tasks is None else job.retriable_states
            named = job.tasks.find(*states, within=control.tasks)
            # Users cannot name hidden tasks. One whose prerequisite is still failed fails again.
            hidden = job.tasks.find_hidden(*states)
            job.reset(sorted(named + hidden))
        case "pause" | "resume":
            job.paused = "paused" if control.verb == "pause" else ""
        case "interrupt":
            job.paused = "interrupted"
        case "abort":
            job.paused = "interrupted"
            held = job.tasks.find(HELD, hidden=True)
            attempts.revoke(state, job, held)
            attempts.requeue(job, held, started=True, why="it was interrupted")
        case "attach":
            job.feeds.append(record.feed)
            state.feeds[record.feed].job = job.number
            job.complete = job.complete and not job.promises
        case "start":
            outdated = job.tasks.find(DONE, within=control.tasks or [])
            job.reset(outdated)
            job.kept -= ranges.count(outdated)
            job.awaits_start = False
        case "decline":
            job.paused = f"not started: {control.reason}"
        case "upgrade":
            job.spec = structs.replace(job.spec, code=control.code)
        case "republish" if job.spec.results == "beside":
            known = ranges.overlap(control.tasks or [], 0, len(job.tasks))
            job.unpublished.update(ranges.each(known))
        case "forget" if state.has_ended(job) and not state.held_back_by(job):
            del state.jobs[job.number], state.submissions[job.token]
            if state.latest is job:
                state.latest = next(reversed(state.jobs.values()), None)


def promise_held(_: StateBase, job: JobState, record: records.PromiseHeld) -> None:
    if job.promises:
        act = job.promises.hold if record.hold.held else job.promises.let_go
        act(record.hold.promise, record.feed)


def space_used(state: StateBase, record: records.SpaceUsed) -> None:
    request = record.request
    owner = request.owner if isinstance(request, Seek) else None
    if isinstance(request, Seek) and isinstance(owner, AttemptId) and not state.holds(owner):
        state.spaces.answer(record.feed, request.name, None)
    else:
        state.spaces.apply(record.feed, request)
