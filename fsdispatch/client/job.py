"""`Job` and `Task`, the handles that a `Farm` gives out."""

import atexit
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, Protocol, Self

from fsdispatch.client import control
from fsdispatch.client.connection import Connection
from fsdispatch.client.job_run import JobRun
from fsdispatch.client.local_slave import SlaveOptions
from fsdispatch.client.options import check_slots
from fsdispatch.client.reader import FarmReader
from fsdispatch.client.result_table import ExtraColumns
from fsdispatch.client.results import Cursor, Result, facts_of, output, result_of, row_of, rows
from fsdispatch.client.status import Counts, count_tasks, has_gone_well, job_state
from fsdispatch.core.job import JobState
from fsdispatch.core.tasks import DONE, FAILED, STATE_NAMES
from fsdispatch.errors import FarmError
from fsdispatch.share.spool import SpoolingStore


class _Farm(Protocol):
    reader: FarmReader
    connected_jobs: set["Job"]

    def connect(self, slots: int = 0) -> Connection: ...


class Job:
    """A job is stored in its farm, so it outlives this object and this program.

    Its properties read the farm each time, so they are always up to date. `outputs` has the
    paths of a workflow's outputs, in the job that `Farm.run` returns.
    """

    id: int
    outputs: list[str]

    def __init__(self, farm: _Farm, number: int, slots: int = 0) -> None:
        self.id = number
        self.outputs = []
        self._farm = farm
        self._slots = slots
        self._run: JobRun | None = None
        self._waiters = 0
        self._lock = threading.RLock()
        self._pid = os.getpid()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"

    @property
    def name(self) -> str:
        """This is the name that the job was given, or else that of its inputs."""
        return self._read().spec.name

    @property
    def state(self) -> str:
        """This is the word that `fsdispatch status` shows, such as "running" or "failed"."""
        job = self._read()
        return job_state(self._farm.reader.replica.state, job)

    @property
    def counts(self) -> Counts:
        """This counts the job's tasks that are in each state."""
        return count_tasks([self._read()])

    @property
    def succeeded(self) -> bool:
        """This is true if the job has ended with all of its tasks done."""
        return self._has_ended(None) and has_gone_well(self._read())

    def wait(self, timeout: float | None = None, *, slots: int | None = None) -> Self:
        """Wait until the job has ended, and return it. Failed tasks raise nothing.

        While it waits, this program is the master if the farm has none. With `slots`, that many
        cores here work on the job too. If the job cannot go on, as when no slave is running, a
        warning says why. After `timeout` seconds it raises TimeoutError, and the job goes on.
        """
        self._wait_for(None, timeout, slots)
        return self

    def follow(self) -> Iterator[Result]:
        """Yield the results in the order of the inputs, waiting for each as `wait` does."""
        store, cursor = SpoolingStore(self._farm.reader.store.farm), Cursor(self._read().feed)
        ended: list[int] = []

        def has_news() -> bool:
            has_ended = self._has_ended(run)
            ended[:] = cursor.advance(self._read(), skip_unfinished=has_ended)
            return has_ended or bool(ended)

        with self._connected(None) as run:
            while run.wait(has_news) and ended:
                job = self._read()
                for task in ended:
                    if job.tasks[task] >= DONE and job.tasks.is_listed(task):
                        yield result_of(store, job, row_of(store, job, task))

    def results(self, *, failed: bool = False) -> Iterator[Result]:
        """Yield a result for every task as it stands now, in the order of the inputs.

        It does not wait. With `failed`, it yields only the tasks that have failed.
        """
        store, job = self._farm.reader.store, self._read()
        return (result_of(store, job, row) for row in rows(store, job, FAILED if failed else None))

    def table(self, *, parse: Literal["json"] | None = None) -> list[dict[str, Any]]:
        """Return a row for every task as it stands now, ready for `pandas.DataFrame`.

        A row has the fields of a `Result`, with its outputs as text, and the task's named values.
        With `parse`, it also has the fields of the JSON objects that the task printed.
        """
        store, job = self._farm.reader.store, self._read()
        extra, table = ExtraColumns(store, job, parse), []
        for row in rows(store, job):
            facts = facts_of(job, row)
            for stream in ("out", "err"):
                data = b"".join(output(store, job, row, stream))
                facts[f"std{stream}"] = data.decode(errors="replace")
            table.append(facts | extra.values(row) | extra.printed(row))
        return table

    def retry(self) -> int:
        """Queue the failed tasks again, and return how many there are. Then call `wait`."""
        return control.retry(self._farm.reader, [str(self._read().number)])

    def cancel(self) -> int:
        """Cancel the tasks that have not ended, killing those that run. Return how many."""
        return control.cancel(self._farm.reader, [str(self._read().number)])

    def pause(self) -> None:
        """Start no more of the job's tasks. Those that are running finish."""
        control.pause_or_resume(self._farm.reader, "pause", [str(self._read().number)])

    def resume(self) -> None:
        """Let a job that was paused or interrupted go on."""
        control.pause_or_resume(self._farm.reader, "resume", [str(self._read().number)])

    def _read(self) -> JobState:
        job = self._farm.reader.state().jobs.get(self.id)
        if job is None:
            raise FarmError(f"Job {self.id} is gone: `clean` has removed it. Submit it again.")
        return job

    def _has_ended(self, run: JobRun | None) -> bool:
        if run and not run.has_ended():
            return False
        # The run's own session may not have heard of a retry that was sent just now.
        job = self._read()
        return self._farm.reader.replica.state.has_ended(job) or (job.cancelled and not job.running)

    def _wait_for(self, task: int | None, timeout: float | None, slots: int | None = None) -> None:
        def is_done(run: JobRun | None) -> bool:
            return (task is not None and self._read().tasks[task] >= DONE) or self._has_ended(run)

        if self._run is None and is_done(None):
            return
        with self._connected(slots) as run:
            has_ended = run.wait(lambda: is_done(run), timeout)
        if not has_ended:
            what = f"Job {self.id}" if task is None else f"Task {self.id}.{task + 1}"
            raise TimeoutError(f"{what} has not ended within {timeout} s. The job goes on.")

    @contextmanager
    def _connected(self, slots: int | None) -> Iterator[JobRun]:
        """Keep a connection for as long as someone waits, or tasks may run here."""
        with self._lock:
            self._slots = self._slots if slots is None else check_slots(slots)
            if self._run is None:
                self._keep(JobRun(self._farm.connect(self._slots))).follow(self.id)
            assert self._run is not None
            if self._slots:
                self._run.connection.start_slave(SlaveOptions(self._slots))
            run, self._waiters = self._run, self._waiters + 1
        has_failed = False
        try:
            yield run
        except Exception:
            has_failed = True
            raise
        finally:
            with self._lock:
                self._waiters -= 1
                if not self._waiters and (has_failed or not self._stays_connected(run)):
                    self._disconnect()

    def _stays_connected(self, run: JobRun) -> bool:
        return run.connection.slave is not None and not self._has_ended(run)

    def _keep(self, run: JobRun) -> JobRun:
        self._run = run
        self._farm.connected_jobs.add(self)
        atexit.register(self._leave)
        return run

    def _leave(self) -> None:
        """Leave the job to the farm, because the `Farm` is closing or the program is ending."""
        if self._pid == os.getpid():  # A forked process has none of the threads.
            self._disconnect()

    def _disconnect(self) -> None:
        with self._lock:
            run, self._run = self._run, None
            self._farm.connected_jobs.discard(self)
            atexit.unregister(self._leave)
            if run:
                run.close()


class Task:
    """This is one task of a job. Its `id`, such as "2.17", is the one that the commands take."""

    id: str
    job: Job

    def __init__(self, job: Job, index: int) -> None:
        self.id = f"{job.id}.{index + 1}"
        self.job = job
        self._index = index

    def __repr__(self) -> str:
        return f"<Task {self.id}>"

    @property
    def state(self) -> str:
        """This is one of "waiting", "running", "done", "failed" and "cancelled"."""
        return STATE_NAMES[self.job._read().tasks[self._index]]

    def wait(self, timeout: float | None = None) -> Result:
        """Wait for this task as `Job.wait` does for all, and return its result."""
        self.job._wait_for(self._index, timeout)
        return self.result()

    def result(self) -> Result:
        """Return the task's result as it stands now, without waiting."""
        store, job = self.job._farm.reader.store, self.job._read()
        return result_of(store, job, row_of(store, job, self._index))

    def retry(self) -> None:
        """Queue the task again if it has failed or was cancelled.

        Outside a graph, a task that has succeeded runs again too.
        """
        self.job._read()
        control.retry(self.job._farm.reader, [self.id])

    def cancel(self) -> None:
        """Cancel the task, killing it if it runs. Tasks that come after it are cancelled too."""
        self.job._read()
        control.cancel(self.job._farm.reader, [self.id])
