"""The process of the master plans a workflow with `--after` if its command has left."""

import os
from contextlib import closing, suppress

from fsdispatch.client.connection import Connection
from fsdispatch.core.messages import Control
from fsdispatch.errors import FarmError
from fsdispatch.inputs.job_source import JobRequest
from fsdispatch.share.farm import FarmFolder
from fsdispatch.share.session import Session
from fsdispatch.workflows.workflow import Workflow


def start_for_submitter(folder: FarmFolder, number: int) -> None:
    """Whatever stands in the way is noted in the job."""
    session = Session(folder)
    with suppress(FarmError, OSError), closing(Connection(session)) as connection:
        connection.waits_for_jobs = False
        connection.say = lambda _: None
        session.start()
        connection.wait(lambda: session.has_caught_up)
        with session.changed:
            job = session.state.jobs.get(number)
            if not (job and session.state.is_due_to_start(job)):
                return
            spec, path = job.spec, os.path.join(folder.find(job.spec.cwd), job.spec.prefix or "")
        request = JobRequest(
            name=spec.name,
            env=[f"{name}={value}" for name, value in spec.env.items()],
            params=[f"{name}={value}" for name, value in spec.params.items()],
            depends=spec.depends,
            again=spec.again,
            keep=spec.keep,
            options=spec.options,
        )
        try:
            Workflow(path, request).start_late(connection, job, "submit")
        except FarmError as error:
            connection.ask(Control("decline", number, reason=str(error)))
