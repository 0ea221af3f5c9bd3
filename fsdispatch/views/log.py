"""The ledger in words."""

import logging
from collections.abc import Iterator

from fsdispatch.client.reader import FarmReader
from fsdispatch.client.status import label_or_blank
from fsdispatch.core import ranges, records
from fsdispatch.core.messages import Put, Role, Seek
from fsdispatch.core.ranges import Ranges
from fsdispatch.core.slaves import slave_id
from fsdispatch.core.state import State
from fsdispatch.core.tasks import first_of
from fsdispatch.share.codec import encode_text
from fsdispatch.share.packs import Store
from fsdispatch.share.replica import Replica
from fsdispatch.views.text import duration, escape_controls, plural, timestamp

TASKS_NAMED = 3
_PAST = {
    "retry": "retried",
    "cancel": "cancelled",
    "pause": "paused",
    "resume": "resumed",
    "interrupt": "interrupted",
    "abort": "interrupted, and its running tasks killed",
    "attach": "joined by a client",
    "forget": "cleaned away",
    "upgrade": "moved to newer code",
    "republish": "published again, in case a deposed master has overwritten the files",
}


def log_lines(reader: FarmReader, *, as_json: bool) -> Iterator[str]:
    replica = Replica(reader.folder)
    for record in replica.apply_each():
        if as_json:
            yield encode_text(record).decode()
            continue
        for line in LogPrinter(replica.state, reader.store).tell(record):
            yield f"{timestamp(record.time)}  {escape_controls(line, 1000)}"
    for damage in replica.damage:
        logging.getLogger("fsdispatch").warning("%s", damage)


class LogPrinter:
    def __init__(self, state: State, store: Store) -> None:
        self._state = state
        self._store = store

    def tell(self, record: records.Record) -> Iterator[str]:
        """Describe a record that has been applied to the state. Bookkeeping yields nothing."""
        match record:
            case records.TermBegan() if record.role != Role.LEDGER_ONLY:
                yield f"master started on {record.host} (term {record.term})"
            case records.TermEnded() if (
                self._state.term and self._state.term.role != Role.LEDGER_ONLY
            ):
                yield "master finished" if record.finished else "master stopped"
            case records.Noted():
                yield record.text
            case records.JobOpened():
                verb = "submitted" if record.token == record.feed else "submitted again"
                yield f"job {record.job} ({record.spec.name}) {verb}"
            case records.TasksListed():
                yield f"job {record.job} listed {plural(ranges.count(record.tasks), 'task')}"
            case records.Controlled(job=job, control=control):
                what = self.tasks(job, control.tasks) if control.tasks else f"job {job}"
                yield f"{what} {_PAST[control.verb]}"
            case records.Answered() if record.refusal:
                yield f"a request was refused: {record.refusal}"
            case records.SpaceUsed(request=Put() as put):
                yield f"{plural(len(put.tuples), 'tuple')} written to the space {put.space}"
            case records.SpaceUsed(request=Seek() as seek):
                yield f"a tuple was asked of the space {seek.space}"
            case records.GivenUp():
                why = (
                    "it keeps killing its slave" if record.kill_slaves else "no slave can start it"
                )
                yield f"{self.tasks(record.job, record.tasks)} failed: {why}"
            case _:
                yield from self._about_slave(record)

    def tasks(self, number: int, tasks: Ranges) -> str:
        job, count = self._state.jobs.get(number), ranges.count(tasks)
        if job is None or count > TASKS_NAMED or (tasks and tasks[-1][1] > len(job.tasks)):
            spans = (f"{a + 1}-{b}" if b > a + 1 else str(b) for a, b in tasks[:TASKS_NAMED])
            more = ", ..." if len(tasks) > TASKS_NAMED else ""
            return f"{plural(count, 'task')} of job {number} ({', '.join(spans)}{more})"
        return ", ".join(
            f"{job.label(task)} ({escape_controls(label_or_blank(self._store, job, task), 60)})"
            for task in first_of(tasks, count)
        )

    def _about_slave(self, record: records.Record) -> Iterator[str]:
        who = f"slave {slave_id(getattr(record, 'slave', ''))}"
        match record:
            case records.SlaveJoined(profile=profile):
                slots = plural(profile.capacity.cpus, "slot")
                yield f"{who} joined from {profile.process.host} with {slots}"
            case records.SlaveLeaving():
                yield f"{who} is finishing its tasks before it leaves"
            case records.SlaveGone():
                yield f"{who} was lost: {record.lost}" if record.lost else f"{who} left"
            case records.Allocated() if record.tasks:
                yield f"{who} was allocated {self.tasks(record.job, record.tasks)}"
            case records.Completed():
                if record.done:
                    done = self.tasks(record.job, record.done)
                    yield f"{who} completed {done} in {duration(record.seconds)}"
                for failure in (*record.failed, *record.retried):
                    task = self.tasks(record.job, [(failure.task, failure.task + 1)])
                    again = "" if failure in record.failed else " (it will be tried again)"
                    yield f"{who} failed {task}: {failure.reason}{again}"
            case records.HandedBack():
                why = f": {record.unable}" if record.unable else ""
                yield f"{who} handed back {self.tasks(record.job, record.tasks)}{why}"
            case records.Emitted():
                task = self.tasks(record.job, [(record.task, record.task + 1)])
                yield f"{task} emitted {plural(record.count, 'result')}"
