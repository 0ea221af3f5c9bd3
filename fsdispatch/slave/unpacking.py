"""Turning a claimed ticket into tasks that a slot can run."""

from fsdispatch.core import ranges
from fsdispatch.core.messages import Work
from fsdispatch.share.farm import Farm
from fsdispatch.share.packs import JobFiles, Store
from fsdispatch.slave.bench import Assignment
from fsdispatch.slot.protocol import Item, Setup


def assignment_for(farm: Farm, slave: str, number: int, work: Work) -> Assignment:
    files = JobFiles(farm, work.token, work.spec)
    setup = Setup(
        job=work.job,
        token=work.token,
        spec=work.spec,
        edition=work.edition,
        slave=slave,
        cwd=farm.find(work.spec.cwd),
        source=files.source,
        farm=farm.root,
        key_file=farm.key_file,
    )
    return Assignment(number, work, files, setup)


def read_items(store: Store, work: Work) -> list[Item]:
    items: dict[int, Item] = {}
    for inputs in work.inputs:  # Oldest first, so a task that was listed twice gets its latest.
        batch = store.batch(inputs.at)
        raw, files, first = batch.inputs, batch.files, batch.first + 1
        position = 0
        for start, stop in inputs.tasks:
            shift = position - start
            position += stop - start
            for task in ranges.each(ranges.overlap(work.tasks, start, stop)):
                at = task + shift
                items[task] = (
                    task,
                    raw[at],
                    first + at,
                    files[at] if files else "",
                    batch.stamp(at),
                )
    return list(items.values())
