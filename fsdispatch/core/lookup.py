"""Finding the job that a name, or a command typed again, refers to."""

from fsdispatch.core.job import JobState
from fsdispatch.core.spec import JobSpec
from fsdispatch.core.state import State


def job_named(state: State, name: str) -> JobState | None:
    """The job with this number, else the newest with this name."""
    if name.isdecimal() and int(name) in state.jobs:
        return state.jobs[int(name)]
    names = (name, name.rstrip("/\\"))
    return next((job for job in reversed(state.jobs.values()) if job.spec.name in names), None)


def job_to_resume(state: State, spec: JobSpec, present: set[str]) -> JobState | None:
    """The job that this submission continues, if any. `present` holds live clients' feeds.

    The very same command adopts its job. A similar one, with other inputs or another name,
    takes over only a job that has stopped: it must not drop tasks that someone still awaits.
    """
    # The chunks of two streams have the same names, whatever they hold.
    if spec.has_promises or (spec.source == "chunks" and spec.path is None):
        return None
    identity = spec.identity
    similar = [job for job in reversed(state.jobs.values()) if job.spec.identity == identity]
    extensible = None
    for job in sorted(similar, key=lambda job: job.spec.signature != spec.signature):
        stopped = state.has_ended(job) or (job.spec.attached and present.isdisjoint(job.feeds))
        # An equal command may still have other inputs. A pipe may go on differently after its
        # first lines, and a `run` whose list has changed must print the results of the new list.
        unsure = spec.source == "stdin" or (
            not job.spec.waits_for_slaves and spec.sample != job.spec.sample
        )
        same = job.spec.signature == spec.signature and (stopped or not unsure)
        if spec.path is not None:
            if same or stopped:
                return job
        elif job.succeeded and not spec.keep:
            if same:
                return None  # Nothing can show that its answers are still good.
        elif same or (stopped and not set(spec.sample).isdisjoint(job.spec.sample)):
            return job
        elif stopped and spec.keep and spec.name == job.spec.name:
            extensible = extensible or job  # New values may have pushed the old out of the sample.
    return extensible
