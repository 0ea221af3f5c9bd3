"""A graph's task runs its own command, in its own folder, with its own timeout and cores."""

import os
from contextlib import closing

from fsdispatch.client.results import rows
from fsdispatch.commands.task_command import TaskCommand
from fsdispatch.core.messages import Batch, Link, Listed, Submit
from fsdispatch.core.spec import JobSpec, Resources
from fsdispatch.farm import Farm


def test_each_task_has_its_own_command_folder_timeout_and_cores(site):
    odd = site.write(os.fsdecode(b"caf\xe9/file"), "inside\n").parent
    with closing(Farm(site.flags)) as farm, closing(farm.connect(slots=2)) as connection:
        place = farm.folder.place
        tasks = [
            TaskCommand(command=b"echo $FSDISPATCH_CPUS; exit 7"),
            TaskCommand(command=b"echo $FSDISPATCH_CPUS"),
            TaskCommand(command=[b"echo", b"$HOME; *"]),
            TaskCommand(command=b"cat file", folder=place(str(odd))),
            TaskCommand(command=b"sleep 600", timeout_seconds=0.05),
            TaskCommand(command=b"sleep 0.2; ls -d flags"),
        ]
        spec = JobSpec(name="graph", source="graph", action="graph", cwd=place(str(site.path)))
        links = [Link(1, demand=Resources(cpus=2))]
        connection.start()
        connection.ask(Submit(spec), Batch([t.encode("t") for t in tasks], links=links), Listed())
        job = connection.session.job
        connection.wait(lambda: not job.tasks.unfinished)
        outcomes = [row.outcome for row in rows(connection.session.store, job)]
    assert [(each.detail.exit_code, each.stdout) for each in outcomes] == [
        (7, b"1\n"),
        (0, b"2\n"),
        (0, b"$HOME; *\n"),
        (0, b"inside\n"),
        (124, b""),
        (0, b"flags\n"),
    ]
