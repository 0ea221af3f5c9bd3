"""Starting a workflow's job, or taking up the one that already runs it."""

import os
import shutil
from collections.abc import Callable
from contextlib import closing

from fsdispatch.calls.encoding import Blobs, Encoder
from fsdispatch.client.results import rows
from fsdispatch.core.job import JobState
from fsdispatch.core.messages import Batch, Control, Listed, Request, Submit
from fsdispatch.core.spec import JobSpec
from fsdispatch.core.tasks import CANCELLED, DONE, FAILED
from fsdispatch.errors import FarmError
from fsdispatch.inputs.job_source import JobRequest, parse_environment
from fsdispatch.share.packs import JobFiles
from fsdispatch.share.session import Session
from fsdispatch.slot.calls import PYTHON
from fsdispatch.workflows.copies import Copies
from fsdispatch.workflows.plan import Plan, Setting
from fsdispatch.workflows.results import SUFFIX, ResultsFolder
from fsdispatch.workflows.running import KEPT
from fsdispatch.workflows.stamping import stamp_of
from fsdispatch.workflows.tasks import Labelled, lay_out

Wait = Callable[[Callable[[], object]], None]


class FlowSubmission:
    def __init__(
        self, session: Session, plan: Plan, request: JobRequest, *, attached: bool
    ) -> None:
        farm, name = session.farm, os.path.basename(plan.path)
        base = os.path.abspath(os.path.dirname(plan.path))
        self.plan = plan
        self.results = ResultsFolder(farm, base, name + SUFFIX)
        self.is_adopted = False
        self._session = session
        env = parse_environment(request.env)
        self._spec = JobSpec(
            name=request.name or name,
            source="python",
            action="call",
            cwd=farm.place(base),
            path=farm.place(plan.path),
            env=env,
            options=request.options,
            again=request.again,
            attached=attached,
            waits_for_slaves=not attached,
            signature=stamp_of((plan._replace(path=name), request.name, request.options, env)),
            python=PYTHON,
        )

    def begin(self, wait: Wait, let_finish: Callable[[JobState], None]) -> JobState:
        """`wait` returns once its condition holds. `let_finish` returns once an earlier version
        of the workflow has no task running, since what those make may still be good.
        """
        session = self._session

        def ask(*requests: Request) -> None:
            serial = session.send(*requests)
            wait(lambda: session.is_answered(serial))
            session.check_refusal()

        def make_way(before: int) -> JobState | None:
            """Stop the earlier jobs, unless there is one to adopt."""
            while earlier := self._unfinished_job(before):
                wait(lambda: earlier.complete or not session.state.is_listing(earlier))
                if self._may_adopt(earlier):
                    return earlier
                if earlier.running and not self._spec.again:
                    let_finish(earlier)
                ask(Control("cancel", earlier.number))
            return None

        ask(Control("attach"))  # Answered after all that earlier clients left unanswered.
        earlier = self._unfinished_job()
        if not (earlier and self._may_adopt(earlier)):
            # Opened first: that settles which of two clients goes on, and an earlier job's master
            # does not send the slaves home when that job stops.
            try:
                ask(Submit(self._spec))
                job = session.job
                assert job is not None
                earlier = make_way(job.number)
                if earlier is None:
                    ask(self._first_call(job), Listed())
                    return job
            except BaseException:
                session.send(Control("cancel"), Listed(), Control("forget"))
                raise
            ask(Listed(), Control("forget"))
        with session.changed:
            number, failed = earlier.number, earlier.tasks.find(FAILED, CANCELLED)
        ask(Control("attach", number), Control("retry", number, failed), Listed())
        self.is_adopted = True
        return earlier

    def tidy(self, job: JobState) -> None:
        """Remove what killed attempts have left."""
        drafts = self.results.drafts(job.token)
        with self._session.changed:
            is_idle = not job.running
        for path in drafts if is_idle else ():
            shutil.rmtree(path, ignore_errors=True)

    def count_kept(self, job: JobState) -> int:
        outcomes = (row.outcome for row in rows(self._session.store, job, DONE))
        return sum(each.stdout.startswith(KEPT.encode()) for each in outcomes if each)

    def _unfinished_job(self, before: float = float("inf")) -> JobState | None:
        state = self._session.state
        with self._session.changed:
            for job in state.active.values():
                is_live = job.tasks.unfinished or (state.is_listing(job) and not job.cancelled)
                if job.number < before and is_live and _place(job.spec) == _place(self._spec):
                    return job
        return None

    def _may_adopt(self, job: JobState) -> bool:
        is_same = job.spec.signature == self._spec.signature and not self._spec.again
        return is_same and bool(job.tasks.unfinished) and self.results.belongs_to(job.token)

    def _first_call(self, job: JobState) -> Batch:
        farm, plan = self._session.farm, self.plan
        try:
            self.results.begin_job(job.token)
            with self.results.draft(job.token) as bin_folder:  # No old output may pass for new.
                Copies(self.results, job.token).withdraw_all([*plan.outputs], bin_folder)
        except OSError as error:
            raise FarmError(
                f"Cannot write in {plan.path}{SUFFIX}: {error.strerror}. "
                "Keep the workflow in a folder where you can make that one."
            ) from None
        folders = {os.path.dirname(item.path) for p in plan.given.values() for item in p.whole}
        folders.update(step.folder for step in plan.steps)
        places = {folder: farm.place(folder) for folder in filter(os.path.isabs, folders)}
        with closing(Blobs(JobFiles(farm, job.token, job.spec), job.token)) as blobs:
            encoder = Encoder(job.token, blobs)
            head = encoder.head(Labelled("(plan)", lay_out))
            raw, _ = encoder.encode(head, (Setting(self.results.name, places), plan), None)
            blobs.flush()
        return Batch([raw])


def _place(spec: JobSpec) -> tuple[object, ...]:
    return spec.action, spec.cwd.key, spec.path and spec.path.key
