"""Turning a claimed ticket into tasks that a slot can run."""

import errno
from itertools import count, repeat

from fsdispatch.core import ranges
from fsdispatch.core.messages import Work
from fsdispatch.share.farm import FarmFolder
from fsdispatch.share.packs import JobFiles, Store
from fsdispatch.slave.task_queue import Assignment
from fsdispatch.slot.protocol import Item, Setup


def assignment_for(farm: FarmFolder, slave: str, number: int, work: Work) -> Assignment:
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


def read_items(store: Store, work: Work) -> dict[int, Item]:
    """Read a ticket's inputs, leaving out the tasks whose inputs are damaged for good."""
    items: dict[int, Item] = {}
    for inputs in work.inputs:  # They come oldest first, so a task gets its latest listing.
        try:
            batch = store.batch(inputs.at)
        except OSError as error:
            if error.errno != errno.EBADMSG or not work.unattended:
                raise
            continue
        position = 0
        for start, stop in ranges.unpacked(inputs.tasks):
            for low, high in ranges.overlap(work.tasks, start, stop) if start >= 0 else ():
                places = range(position + low - start, position + high - start)
                part = slice(places.start, places.stop)
                columns = zip(
                    range(low, high),
                    batch.inputs[part],
                    count(batch.first + places.start + 1),
                    batch.files[part] or repeat(""),
                    map(batch.stamp, places) if batch.stamps else repeat(batch.version),
                    strict=False,
                )
                items.update(zip(range(low, high), columns, strict=True))
            position += stop - start
    return items
