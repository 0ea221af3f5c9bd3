"""A real slave gives each task of one job the resources that the task asked for."""

from fsdispatch.commands.task_command import TaskCommand
from fsdispatch.core.messages import Batch, Link, Listed, Submit
from fsdispatch.core.spec import JobSpec, PortablePath, Resources
from fsdispatch.core.tasks import DONE
from fsdispatch.share.locate import open_or_create
from fsdispatch.share.session import Session

SHOW = b"echo $FSDISPATCH_CPUS $OMP_NUM_THREADS ${CUDA_VISIBLE_DEVICES:-none}"


def test_each_task_sees_its_own_cores_and_gpus_and_one_that_fits_nowhere_says_so(site):
    demands = [None, Resources(3), Resources(1, 0, 1), Resources(2, 10), Resources(64)]
    spec = JobSpec(name="mixed", source="graph", action="graph", cwd=PortablePath("/"))
    inputs = [TaskCommand(command=SHOW).encode(f"t{n}") for n in range(len(demands))]
    links = [Link(n, demand=demand) for n, demand in enumerate(demands)]
    with Session(open_or_create(str(site.flags), None, group=False)) as session:
        session.send(Submit(spec), Batch(inputs, links=links), Listed())
        site.start("master", "--watch")
        unset = dict.fromkeys(["OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"])
        site.start("slave", "-j", "3", "--gpus", "1", env=unset)
        session.wait_until(lambda: session.job and session.job.tasks.counts[DONE] == 4)
    printed = [row["stdout"] for row in site.results()]
    assert printed[:4] == ["1 1 none\n", "3 3 none\n", "1 1 0\n", "2 2 none\n"]
    assert "no slave has 64 cpus" in site.run("show", "1.5").out
