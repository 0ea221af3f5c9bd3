"""Farms written record by record, for histories too long or too odd to run in a test."""

import heapq
import random

import msgspec

from fsdispatch.core import records
from fsdispatch.core.messages import Batch, Detail, Failure, Link, Profile, Results, Role
from fsdispatch.core.spec import JobSpec, PortablePath, Resources
from fsdispatch.share.append_file import AppendFile
from fsdispatch.share.ledger import LedgerWriter, segment_name
from fsdispatch.share.locate import open_or_create
from fsdispatch.share.packs import JobFiles
from fsdispatch.system.host import Host

BATCH = 10_000
HOSTILE = r""""'></svg><script>x()</script><img src=x onerror=x()>&lt;\N"""


class History:
    """Set `time` to move the master's clock."""

    def __init__(self, flags):
        self.farm = open_or_create(str(flags), None, group=False)
        self.time = 1_800_000_000.0
        self._ledger = None
        self._inputs = AppendFile(self.farm, "jobs/inputs", self.farm.open("jobs/inputs", "new"))
        self._packs = {}
        self._tickets = {}
        self.new_master()

    def new_master(self):
        follows, term = None, 1
        if self._ledger:
            self._ledger.commit()
            self._ledger.close()
            size = self.farm.disk.size(self.farm.path(segment_name(self._ledger.term)))
            follows, term = (self._ledger.term, size), self._ledger.term + 1
        self._ledger = LedgerWriter(self.farm, term)
        self.add(records.TermBegan(term=term, host="head", role=Role.DEDICATED, follows=follows))

    def add(self, record):
        record.time = self.time
        self._ledger.add(record)

    def close(self):
        for log in (self._inputs, *self._packs.values()):
            log.flush()
            log.close()
        self._ledger.commit()
        self._ledger.close()
        return self.farm

    def job(self, name, inputs, *, after=(), needs=None):
        """With `needs`, which gives the calls that a call needs, it is a Python job."""
        number = len(self._packs) + 1
        feed, serials = f"feed{number}", iter(range(1, 1 << 30))
        action = "call" if needs else "command"
        spec = JobSpec(name=name, source="list", action=action, cwd=PortablePath("/"))
        self._packs[number] = JobFiles(self.farm, feed, spec).create_log("all")

        def answer(kind, **fields):
            self.add(kind(feed=feed, serial=next(serials), job=number, **fields))

        answer(records.JobOpened, token=feed, spec=spec, after=list(after))
        for first in range(0, len(inputs), BATCH):
            part = inputs[first : first + BATCH]
            at = self._inputs.add_frame(msgspec.msgpack.encode(Batch(part)))
            links = [
                Link(position, needs=[f"{feed}:{each}" for each in needs(first + position)])
                for position in range(len(part) if needs else 0)
            ]
            answer(records.TasksListed, at=at, tasks=[(first, first + len(part))], links=links)
        answer(records.ListingClosed)
        self.add(records.FeedClosed(feed=feed, serial=next(serials) - 1))
        return number

    def join(self, slave, host, slots=1):
        process = Host().process._replace(host=host)
        profile = Profile(process=process, nonce=slave, capacity=Resources(slots))
        self.add(records.SlaveJoined(slave=slave, profile=profile))
        self._tickets[slave] = 0

    def lose(self, slave):
        claimed = self._tickets[slave]
        self.add(records.SlaveGone(slave=slave, lost="it fell silent", claimed=claimed))

    def allocate(self, slave, job, tasks, at_once=1):
        self._tickets[slave] += 1
        ticket, span = self._tickets[slave], [(tasks.start, tasks.stop)]
        self.add(
            records.Allocated(slave=slave, ticket=ticket, job=job, tasks=span, at_once=at_once)
        )

    def complete(self, slave, job, tasks, seconds, stderr=None):
        """The slave's last ticket. With `stderr`, its first task fails."""
        failed = [Failure(tasks[0], 1, "exit 1")] if stderr else []
        details = {tasks[0]: Detail(1, "exit 1", stderr)} if stderr else {}
        results = Results(list(tasks), seconds, [b""] * len(tasks), details=details)
        done = tasks[len(failed) :]
        self.add(
            records.Completed(
                job=job,
                slave=slave,
                ticket=self._tickets[slave],
                line=0,
                at=self._packs[job].add_frame(msgspec.msgpack.encode(results)),
                seconds=sum(seconds),
                done=[(done.start, done.stop)] if done else [],
                failed=failed,
            )
        )

    def work(self, slave, job, task, seconds, stderr=None):
        self.allocate(slave, job, range(task, task + 1))
        self.time += seconds
        self.complete(slave, job, range(task, task + 1), [seconds], stderr)


def write_large_farm(flags, *, tasks, slaves, per_ticket):
    """Every 50th slave is lost on the way, and one ticket in 500 has a failure."""
    history, chance = History(flags), random.Random(1)
    job = history.job("sweep", [b"input-%d" % task for task in range(tasks)])
    todo = [range(n, min(n + per_ticket, tasks)) for n in range(0, tasks, per_ticket)][::-1]
    tickets, began = len(todo), history.time
    due = [(began + chance.random() * tickets / slaves / 5, n, None, None) for n in range(slaves)]
    heapq.heapify(due)
    while due:
        history.time, number, held, seconds = heapq.heappop(due)
        slave = f"{number:02}.1"
        if held is None:
            history.join(slave, f"node{number // 4:03}", 4)
        elif number % 50 == 7 and 0 < len(todo) < tickets * (0.2 + number / slaves / 2):
            history.lose(slave)
            todo.append(held)
            continue
        else:
            stderr = b"out of memory\n" if held.start // per_ticket % 500 == 250 else None
            history.complete(slave, job, held, seconds, stderr)
        if todo:
            held = todo.pop()
            seconds = [chance.lognormvariate(0, 0.5) * 4 / per_ticket for _ in held]
            history.allocate(slave, job, held, 4)
            lasts = sum(seconds) / min(4, len(held))
            heapq.heappush(due, (history.time + lasts, number, held, seconds))
    return history.close()


def write_hostile_farm(flags):
    history = History(flags)
    raw = HOSTILE.encode() + "\x1b]0;x\x07\u202e\uffff\n".encode() + b"\xff\\"
    job = history.job(HOSTILE, [raw, b"x" * 5000])
    history.join("01.1", HOSTILE)
    history.work("01.1", job, 0, 1, stderr=b"</pre>" + raw)
    history.work("01.1", job, 1, 1, stderr=b"y" * 5000)
    history.lose("01.1")
    return history.close()
