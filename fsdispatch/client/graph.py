"""`Graph`: a job of commands that a program adds one by one, also while it runs."""

import os
import shlex
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Self, Unpack, cast

from fsdispatch.client.job import Job, Task, _Farm
from fsdispatch.client.job_run import JobRun
from fsdispatch.client.options import Options, StrPath, TaskOptions, job_options, refuse_unknown
from fsdispatch.commands.programs import NamedDigests, setup_line
from fsdispatch.commands.task_command import TaskCommand
from fsdispatch.commands.words import words_of_line
from fsdispatch.core.job import JobState
from fsdispatch.core.messages import Batch, Link, Listed, Submit
from fsdispatch.core.promises import call_name
from fsdispatch.core.spec import JobOptions, JobSpec, SetupLine
from fsdispatch.errors import FarmError
from fsdispatch.inputs.lines import BATCH_BYTES, BATCH_LINES, MAX_LINE_BYTES
from fsdispatch.inputs.sweeps import check_count

NAME_CHARACTERS = 200


class Graph(Job):
    """A graph is a job whose tasks each have their own command, needs and prerequisites.

    `Farm.graph` makes one. A task starts as soon as it is added and its prerequisites are done,
    so a program can wait for one task, read its output, and then add more:

        with farm.graph("align", slots=8) as graph:
            index = graph.add("bwa index ref.fa", memory_mb=8000)
            for name in graph.add("ls reads").wait().text.split():
                graph.add(["./align.sh", name], after=[index], cpus=4)

    Leaving the `with` block waits for all the tasks and ends the job. If an exception leaves it,
    the tasks that have not ended are cancelled. Until then, `wait` and `follow` return once the
    tasks added so far have ended.
    """

    def __init__(self, farm: _Farm, name: str, slots: int, options: Options) -> None:
        super().__init__(farm, 0, slots)
        self._given = options
        self._options, env = job_options(options)
        self._unsent: deque[tuple[bytes, Link | None, str]] = deque()
        self._added = 0
        self._cwd = os.getcwd()
        self._add_lock = threading.Lock()
        self._is_closed = False
        spec = JobSpec(
            name=_checked_name(name),
            source="graph",
            action="graph",
            cwd=farm.reader.folder.place(self._cwd),
            env=env,
            setup=self._stored_setup(options.get("setup", "")),
            options=self._options,
            waits_for_slaves=not slots,
        )
        self._connection = connection = self._keep(JobRun(farm.connect(slots))).connection
        self._feed = connection.session.feed.name
        connection.session.on_step = self._send_added
        try:
            connection.start()
            connection.ask(Submit(spec))
        except BaseException:
            self._disconnect()
            raise
        assert connection.session.job is not None
        self.id = connection.session.job.number

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        is_orderly = False
        try:
            if error_type is None:
                self.close()
                is_orderly = True
        finally:
            if not is_orderly:
                try:
                    self.cancel()
                finally:
                    self._leave()

    def add(
        self,
        command: str | Sequence[StrPath],
        *,
        name: str | None = None,
        cwd: StrPath | None = None,
        after: Task | Iterable[Task] = (),
        setup: str | None = None,
        **options: Unpack[TaskOptions],
    ) -> Task:
        """Add a task, and return it at once.

        `command` is a line for the shell, or a list of a program and its arguments, which no
        shell reads. It runs in `cwd`, or else in the folder where the graph was made. `name` is
        what `fsdispatch status` and the results call it, and is the command by default.

        The task starts once all the tasks in `after` have succeeded, which they may have already.
        If one of them fails, this task fails without running. An option that is left out takes
        the graph's value. So does `setup`, where an empty text means none.
        """
        own = self._own_options(options)
        needs = [self._promise_of(task) for task in _as_list(after)]
        words = _checked_command(command)
        line = command if isinstance(command, str) else shlex.join(map(os.fsdecode, words))
        stamp = ""
        if self._connection.folder.key_file:  # Slaves then refuse a program that was altered.
            stamp = NamedDigests(os.fspath(cwd or self._cwd)).of(words_of_line(line, os.environ))
        raw = TaskCommand(
            command=words[0] if isinstance(command, str) else words,
            folder=None if cwd is None else self._connection.folder.place(os.fspath(cwd)),
            timeout_seconds=options.get("timeout"),
            setup=None if setup is None else self._stored_setup(setup),
        ).encode(line[:NAME_CHARACTERS] if name is None else _checked_name(name))
        link = Link(0, needs=needs) if needs or own != self._options else None
        if link and own != self._options:
            link.demand, link.tags, link.retries = own.demand, own.needs, own.retries
        with self._add_lock:
            if self._is_closed or self._connection.session.stopping.is_set():
                raise RuntimeError("The graph is closed. Make another with Farm.graph().")
            self._connection.check()
            check_count(self._added + 1, "The graph")
            self._unsent.append((raw, link, stamp))
            self._added += 1
            task = Task(self, self._added - 1)
        self._connection.session.wake()  # Its thread sends this with those that follow closely.
        return task

    def close(self, *, wait: bool = True) -> None:
        """Say that no more tasks will come, and wait for those that were added.

        With `wait=False` it returns once they are stored, and the farm goes on with them.
        """
        with self._add_lock:
            was_open, self._is_closed = not self._is_closed, True
        if was_open and not self._connection.session.stopping.is_set():
            with self._connected(None):
                self._read()
                self._connection.ask(Listed())
        if wait:
            self.wait()

    def _stored_setup(self, line: str) -> SetupLine:
        return setup_line(line, self._cwd, has_key=bool(self._farm.reader.folder.key_file))

    def _own_options(self, options: TaskOptions) -> JobOptions:
        if not options:
            return self._options
        refuse_unknown(options, TaskOptions.__optional_keys__)
        return job_options(cast(Options, {**self._given, **options}))[0]

    def _promise_of(self, task: Task) -> str:
        if not isinstance(task, Task):
            raise TypeError(f"after takes the tasks that add() returned, but got {task!r}.")
        if task.job is not self:
            raise ValueError(
                f"Task {task.id} is not of this graph. To wait for another job, "
                "give after= to Farm.graph()."
            )
        return call_name(self._feed, task._index)

    def _send_added(self) -> None:
        """Send the new tasks in batches. Only the session's thread calls it, so order is kept."""
        while self._unsent:
            batch, size = Batch([]), 0
            while self._unsent and len(batch.inputs) < BATCH_LINES and size < BATCH_BYTES:
                raw, link, stamp = self._unsent.popleft()
                if link:
                    link.position = len(batch.inputs)
                    batch.links.append(link)
                batch.inputs.append(raw)
                batch.stamps.append(stamp)
                size += len(raw)
            self._connection.session.send(batch)

    def _read(self) -> JobState:
        """Read the job once the ledger holds every task that has been added."""
        session, added = self._connection.session, self._added
        if not session.stopping.is_set():
            self._connection.wait(lambda: not session.job or len(session.job.tasks) >= added)
        job = super()._read()
        if len(job.tasks) < added:
            raise FarmError(f"Job {self.id} was cut off before all its tasks were stored.")
        return job

    def _has_ended(self, run: JobRun | None) -> bool:
        if self._is_closed:
            return super()._has_ended(run)
        job = self._read()
        return not job.tasks.unfinished or self._farm.reader.replica.state.has_ended(job)

    def _stays_connected(self, run: JobRun) -> bool:
        return not self._is_closed or super()._stays_connected(run)

    def _leave(self) -> None:
        try:
            if self._pid == os.getpid():
                self.close(wait=False)
        finally:
            super()._leave()


def _as_list(after: Task | Iterable[Task]) -> list[Task]:
    return list(after) if isinstance(after, Iterable) else [after]


def _checked_name(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, but got {name!r}.")
    if not name or "\0" in name:
        raise ValueError("name must not be empty or hold a NUL.")
    return name


def _checked_command(command: str | Sequence[StrPath]) -> list[bytes]:
    """Return the command's words as they are stored. A shell line counts as one word."""
    try:
        words = list(map(os.fsencode, [command] if isinstance(command, str) else command))
    except TypeError:
        raise TypeError(
            f"A command is a string, or a list of strings and paths, but got {command!r:.200}. "
            "To run a Python function, use Executor."
        ) from None
    if not (words and words[0].strip()) or any(b"\0" in word for word in words):
        raise ValueError("A command must not be empty or hold a NUL.")
    if sum(map(len, words)) > MAX_LINE_BYTES:
        raise ValueError(f"A command may have {MAX_LINE_BYTES:,} bytes. Put the rest in a file.")
    return words
