"""With `resume`, an Executor continues an earlier job, and knows that job's calls by their keys.

A job has one snapshot of the user's modules, one initializer and one set of options. So it is
continued only while all of those are the same, and a key needs to cover only the call itself.
"""

import logging
import threading
from collections import Counter

from fsdispatch.client.connection import Connection
from fsdispatch.core import ranges
from fsdispatch.core.job import JobState
from fsdispatch.core.messages import Control
from fsdispatch.core.promises import Broken
from fsdispatch.core.ranges import Ranges
from fsdispatch.core.spec import JobSpec
from fsdispatch.core.tasks import BLOCKED, REFUSED, UNFINISHED, WAITING
from fsdispatch.executor.own_modules import snapshot_is_current
from fsdispatch.share.session import Session

log = logging.getLogger("fsdispatch")
_KEYED = "key-"


def warn_of_namesake(connection: Connection, name: str) -> None:
    session = connection.session
    connection.wait(lambda: session.has_caught_up)
    if earlier := _jobs_named(session, name):
        log.warning(
            "Job %d is also called %s, and this new job uses none of its results. "
            "Give every run resume=True to keep finished calls.",
            earlier[-1].number,
            name,
        )


def continue_job(connection: Connection, spec: JobSpec) -> JobState | None:
    """Attach to the newest job of this name and return it, unless a new job is needed."""
    session = connection.session
    # Its answer comes after those to all that the first client left unanswered.
    connection.ask(Control("attach"))
    if not (earlier := _jobs_named(session, spec.name)):
        return None
    job = earlier[-1]
    if why := _what_differs(session, job.spec, spec):
        log.warning("Job %d is not resumed, since %s. Every call runs anew.", job.number, why)
        if job.spec.signature and _is_deserted(session, job):
            connection.ask(Control("cancel", job.number))
        return None
    # A retry of no tasks lets a job that was cancelled take calls again.
    requests = [Control("attach", job.number), Control("retry", job.number, tasks=[])]
    if _is_deserted(session, job):  # Calls that this run may never make must not go first.
        with session.changed:
            unstarted = _keyed(job, job.tasks.find(WAITING, BLOCKED, REFUSED), set())
        requests.append(Control("cancel", job.number, tasks=unstarted))
    connection.ask(*requests)
    return job


class KnownCalls:
    """It names this run's calls, and finds those that an earlier run has made."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._counts: Counter[str] = Counter()
        self._names: set[str] = set()
        self._lock = threading.Lock()

    def name(self, key: str) -> str:
        """Name a call. Equal calls are counted, since each may draw other random numbers."""
        with self._lock:
            self._counts[key] += 1
            self._names.add(name := f"{_KEYED}{key}-{self._counts[key]}")
        return name

    def has(self, name: str) -> bool:
        """Say whether the job has this call, and it has neither failed nor been cancelled."""
        with self._session.changed:
            job = self._session.job
            if not (job and job.promises and isinstance(task := job.promises.node(name), int)):
                return False
            return not isinstance(job.promises.outcome(job.promises.root(task)), Broken)

    def unwanted(self) -> Ranges:
        """Return the unfinished calls of earlier runs that this run has not made."""
        session = self._session
        with session.changed:
            if session.job is None or not _is_deserted(session, session.job):
                return []
            return _keyed(session.job, session.job.tasks.find(*UNFINISHED), self._names)


def _jobs_named(session: Session, name: str) -> list[JobState]:
    with session.changed:
        jobs = session.state.jobs.values()
        return [job for job in jobs if (job.spec.name, job.spec.action) == (name, "call")]


def _what_differs(session: Session, old: JobSpec, new: JobSpec) -> str:
    if not old.signature:
        return "it was made without resume=True"
    if old.signature != new.signature:
        return "the initializer, its arguments or max_tasks_per_child have changed"
    if (old.identity, old.python) != (new.identity, new.python):
        return "the working folder, env, setup or the version of Python has changed"
    if old.options != new.options:
        return "the Executor's options have changed"
    if not (old.code and snapshot_is_current(session.farm, old.code)):
        return "your own modules have changed"
    return ""


def _is_deserted(session: Session, job: JobState) -> bool:
    """Say whether all the job's other clients are known to be gone."""
    with session.changed:
        others = set(job.feeds) - {session.feed.name}
        return all(session.state.feeds[name].closed for name in others)


def _keyed(job: JobState, tasks: Ranges, spared: set[str]) -> Ranges:
    """Return those of the tasks that a client has named by a key, unless that name is spared."""
    links = job.promises.links if job.promises else {}
    names = ((task, links[task].promise) for task in ranges.each(tasks) if task in links)
    return ranges.of(
        [task for task, name in names if name.startswith(_KEYED) and name not in spared]
    )
