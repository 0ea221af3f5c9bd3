"""Serving every job of a farm as its master, and deciding when that is finished."""

from contextlib import suppress

from fsdispatch.client.connection import Connection, Interrupted
from fsdispatch.client.job_run import JobRun, PreparedJob
from fsdispatch.core.messages import Control, Role
from fsdispatch.core.records import JobOpened, Record, TermBegan, TermEnded
from fsdispatch.inputs.job_source import JobSource
from fsdispatch.master.thread import MasterThread


class MasterRun(JobRun):
    """This run serves the whole farm as its master.

    With `watch`, it goes on after all jobs have ended. With `standby`, it waits its turn.
    """

    def __init__(self, connection: Connection, *, watch: bool, standby: bool) -> None:
        super().__init__(connection)
        self._watch = watch
        self._standby = standby
        self._other_master_finished = False
        self._finished = False

    def serve(
        self, job: JobSource | PreparedJob | None, lease: float, *, keep_slaves: bool
    ) -> bool:
        """Submit the job, or else take up those in the farm. Return whether all have ended."""
        connection = self.connection
        try:
            self._start()
            master = connection.start_master(Role.DEDICATED, lease, standby=self._standby)
            if self._standby:
                connection.say(f"Standing by on {connection.folder.root}.")
            while not (master.loop or self._is_stopped(master) or self._other_master_finished):
                master.join(0.01)
                master.check()
            if master.loop:
                with suppress(Interrupted):
                    self._begin(job)
            self.wait(lambda: self._is_stopped(master) or self._is_finished(master))
        finally:
            self.close(finished=self._finished, keep_slaves=keep_slaves)
        return self._finished

    def _note(self, record: Record) -> None:
        super()._note(record)
        if not self.session.has_caught_up:
            return
        followed = self.connection.followed
        if isinstance(record, JobOpened):
            followed[record.job] = None
        elif isinstance(record, TermBegan):
            self._other_master_finished = False
        elif isinstance(record, TermEnded) and record.finished and self._standby:
            self._other_master_finished = not self._watch
        active = self.session.state.active
        followed.update((number, None) for number, job in active.items() if job.running)

    def _is_stopped(self, master: MasterThread) -> bool:
        loop = master.loop
        return self.signals.interrupted or bool(loop and loop.request_reader.stop_requested)

    def _is_finished(self, master: MasterThread) -> bool:
        session = self.session
        with session.changed:
            is_idle = not self._watch and bool(session.state.jobs) and session.state.all_have_ended
        self._finished = (self._other_master_finished and not master.loop) or (
            is_idle
            and (self.submission is None or self.has_ended())
            and master.is_finished(session.feed.name, session.feed.serial)
        )
        return self._finished

    def _begin(self, job: JobSource | PreparedJob | None) -> None:
        connection, session = self.connection, self.session
        connection.wait(lambda: session.has_caught_up)
        with session.changed:
            unfinished = list(session.state.active.values())
            wanted = [each for each in unfinished if not (job and session.state.has_ended(each))]
            latest = [] if job or self._watch else [session.state.latest]
            connection.followed.update((j.number, None) for j in wanted or filter(None, latest))
        if job:
            self._submit(job, "master")
            return
        connection.say(f"Serving {connection.folder.root}.")
        if not self._standby:
            interrupted = (each for each in unfinished if each.paused == "interrupted")
            session.send(*(Control("resume", each.number) for each in interrupted))
