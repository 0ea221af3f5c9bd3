"""Retrying, cancelling, pausing and resuming jobs, and telling slaves to quit."""

import logging
from collections.abc import Sequence
from contextlib import closing
from typing import Literal, NamedTuple

from fsdispatch.client.connection import Connection
from fsdispatch.client.reader import FarmReader, find_job
from fsdispatch.client.slave_flags import tell_to_quit
from fsdispatch.client.status import QuitResult
from fsdispatch.core import ranges
from fsdispatch.core.job import JobState
from fsdispatch.core.messages import Control, Request, Role, StopMaster
from fsdispatch.core.ranges import Ranges
from fsdispatch.core.tasks import CANCELLED, FAILED, UNFINISHED
from fsdispatch.errors import FarmError
from fsdispatch.share import liveness, masters, slaves
from fsdispatch.share.farm import FarmFolder
from fsdispatch.share.session import Session
from fsdispatch.system.host import Host

log = logging.getLogger("fsdispatch")


def deliver(session: Session, requests: Sequence[Request]) -> bool:
    """Use up a new session to send requests. False means that no master has answered them."""
    with closing(Connection(session)) as connection:
        connection.waits_for_jobs = False
        session.start()
        session.send(*requests)
        session.say_goodbye()
        return connection.deliver()


def send(folder: FarmFolder, requests: Sequence[Request]) -> None:
    if requests and not deliver(Session(folder), requests):
        log.warning("No master has answered. The request is stored, for the next one.")


class RetryPlan(NamedTuple):
    controls: list[Control]
    tasks: int


def plan_retry(reader: FarmReader, names: Sequence[str]) -> RetryPlan:
    """Choose the named tasks, and the failed or interrupted tasks of the named jobs."""
    controls, count = [], 0
    for job, tasks in _targets(reader, names).items():
        # A job that was cancelled as a whole is retried as a whole.
        states = job.retriable_states if tasks else (FAILED, CANCELLED)[: 1 + job.cancelled]
        found = job.tasks.find(*states, within=tasks)
        is_interrupted = job.paused == "interrupted" and not tasks and job.tasks.unfinished
        count += ranges.count(found + (job.tasks.find(*UNFINISHED) if is_interrupted else []))
        controls += [Control("retry", job.number, found)] if found or is_interrupted else []
    return RetryPlan(controls, count)


def has_master_for(reader: FarmReader, plan: RetryPlan) -> bool:
    """Say whether a master will run the plan. An embedded one stays only for present clients."""
    master, state = liveness.live_master(reader.folder, Host()), reader.state()
    feeds = (state.feeds[state.jobs[each.job or 0].feed] for each in plan.controls)
    return master is not None and (
        master.role == Role.DEDICATED or not any(f.closed for f in feeds)
    )


def retry(reader: FarmReader, names: Sequence[str]) -> int:
    plan = plan_retry(reader, names)
    send(reader.folder, plan.controls)
    return plan.tasks


def cancel(reader: FarmReader, names: Sequence[str]) -> int:
    targets = _targets(reader, names).items()
    count = sum(ranges.count(job.tasks.find(*UNFINISHED, within=tasks)) for job, tasks in targets)
    send(reader.folder, [Control("cancel", job.number, tasks) for job, tasks in targets])
    return count


def pause_or_resume(
    reader: FarmReader, verb: Literal["pause", "resume"], names: Sequence[str]
) -> list[int]:
    state = reader.state()
    jobs = [find_job(state, name) for name in names] or [
        job for job in state.active.values() if bool(job.paused) == (verb == "resume")
    ]
    send(reader.folder, [Control(verb, job.number) for job in jobs])
    return [job.number for job in jobs]


def quit_slaves(reader: FarmReader, ids: Sequence[str]) -> QuitResult:
    folder, host = reader.folder, Host()
    newest = slaves.newest_incarnations(folder)
    if unknown := [name for name in ids if name.lower() not in newest]:
        raise FarmError(f"This farm has no slave {unknown[0]}. `fsdispatch status` lists them.")
    beats = liveness.slave_beats(folder, reader.state())
    targets = [newest[name.lower()] for name in ids] or [
        who
        for who in newest.values()
        if who.key in beats and not slaves.has_ended(host, beats[who.key])
    ]
    silent = tell_to_quit(folder, host, targets)
    master = None if ids else liveness.live_master(folder, host)
    if stops_master := master is not None and master.role == Role.DEDICATED:
        with Session(folder) as session:
            session.await_answer(session.send(StopMaster(masters.look_for_master(folder)[0])), 5)
    told = [who.id for who in targets if who not in silent]
    return QuitResult(told, [who.id for who in silent], stops_master)


def _targets(reader: FarmReader, names: Sequence[str]) -> dict[JobState, Ranges | None]:
    """Return the named tasks of each job, or None for a job that was named as a whole."""
    found = [reader.find_job_or_task(name) for name in names]
    chosen: dict[JobState, set[int | None]] = {}
    for job, task in found or [(find_job(reader.state(), None), None)]:
        chosen.setdefault(job, set()).add(task)
    return {
        job: None if None in tasks else ranges.of(sorted(t for t in tasks if t is not None))
        for job, tasks in chosen.items()
    }
