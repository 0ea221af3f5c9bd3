"""What `run` and `retry` do: work on their own jobs here, and be the master if there is none."""

from typing import Any

from fsdispatch.cli.attending import Attendance
from fsdispatch.cli.slaving import settings_from
from fsdispatch.client.results import Cursor, run_output
from fsdispatch.core.messages import Control
from fsdispatch.inputs.job_source import JobSource
from fsdispatch.master.election import DEFAULT_LEASE_SECONDS, MasterSettings
from fsdispatch.share import locate
from fsdispatch.share.farm import FarmFolder
from fsdispatch.share.session import Session
from fsdispatch.slave.thread import SlaveThread


class Guest(Attendance):
    """Ctrl-C interrupts its jobs themselves, wherever they run."""

    def __init__(self, farm: FarmFolder, given: dict[str, Any]) -> None:
        locate.check_trust(farm, pointed_at=locate.is_named(given["flags"]))
        super().__init__(Session(farm), given)
        self._cursor: Cursor | None = None  # If outputs are to be printed.

    def start(self, *, with_slave: bool = True) -> None:
        session, given = self.session, self.given
        session.start()
        # Here those two options are what a task asks for, not what the machine offers.
        settings = settings_from(given | {"memory": None, "gpus": None})
        if with_slave and settings.capacity.cpus:
            self.slave = SlaveThread(session.farm, settings._replace(only_for=session.feed.name))
            self.slave.start()
        lease = given.get("lease", DEFAULT_LEASE_SECONDS)
        self.start_master(MasterSettings("guest", lease, standby=True))

    def run_job(self, source: JobSource) -> int:
        spec = source.spec(self.session.farm, attached=True, waits_for_slaves=False)
        self._cursor = Cursor(self.session.feed.name)
        self.start()
        self.start_submission(source, spec)
        return self.see_jobs_through()

    def see_jobs_through(self) -> int:
        signals, session = self.signals, self.session
        signals.on_signal = self._interrupt
        try:
            while not (signals.interrupted or self.own_jobs_have_ended()):
                self._tick_and_print()
            if signals.interrupted:
                self._let_running_tasks_end()
            self.say_opening()
            self._print_outputs(skip_unfinished=not signals.interrupted)
        except BaseException:
            signals.aborted = True
            self._interrupt()
            session.wait_until(lambda: not any(job.running for job in self.jobs()), 1)
            raise
        finally:
            with session.changed:
                finished = session.state.all_have_ended and not signals.interrupted
            self.stop(finished=finished)
        return self.conclude()

    def _let_running_tasks_end(self) -> None:
        self._interrupt()
        if not self.signals.aborted:
            self.reporter.say("Finishing the running tasks. Ctrl-C again to stop them now.")
        self._tick_and_print()
        while not self._has_come_to_rest():
            self._tick_and_print()

    def _has_come_to_rest(self) -> bool:
        with self.session.changed:
            jobs = self.jobs()
            if not jobs:
                return not (self.master and self.master.loop)
            own_slave_works = self.slave is not None and self.slave.is_alive()
            return self.session.is_answered() and all(
                not (job.running or job.unpublished) if job.paused else not own_slave_works
                for job in jobs
            )

    def _interrupt(self) -> None:
        aborted = self.signals.aborted
        if self.submission:
            self.submission.stopping.set()
        for number in [None] if self.submission else list(self.numbers):
            self.session.send_later(Control("abort" if aborted else "interrupt", number))
        if self.slave:
            self.slave.stop(at_once=aborted)

    def _tick_and_print(self) -> None:
        self.tick()
        self._print_outputs(skip_unfinished=False)

    def _print_outputs(self, *, skip_unfinished: bool) -> None:
        session = self.session
        while self._cursor:
            with session.changed:
                job = session.job
                if not job or job.spec.results == "beside":
                    return
                runs = self._cursor.advance(job, skip_unfinished=skip_unfinished)
            if not runs:
                break
            for run in runs:
                for stream, data in run_output(session.store, job, *run):
                    self.reporter.write(stream, data)
            for each in self.reporter.streams.values():
                each.flush()
