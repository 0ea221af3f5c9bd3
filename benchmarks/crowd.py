"""Thousands of slaves in one process: the real slave loop and real files, with timers for tasks."""

import heapq
import os
import sys
import time
from itertools import count

from fsdispatch.core.messages import Results
from fsdispatch.share.disk import Disk
from fsdispatch.share.farm import FarmFolder
from fsdispatch.share.flags import FlagFile
from fsdispatch.share.locate import open_farm
from fsdispatch.share.slaves import Incarnation, begin_incarnation, open_heartbeat, open_report
from fsdispatch.slave.join import JoinedSlave
from fsdispatch.slave.loop import SlaveLoop, SlaveSettings
from fsdispatch.slot.protocol import Chunk, Update
from fsdispatch.system import files
from fsdispatch.system.host import Host


class TimedCrew:
    """One slot, whose tasks are lines of `sleep SECONDS`."""

    def __init__(self) -> None:
        self.due = float("inf")
        self._update = Update()

    def send(self, slot: int, chunk: Chunk) -> None:
        tasks = [item[0] for item in chunk.items]
        seconds = [float(item[1].split()[1]) for item in chunk.items]
        self._update = Update(Results(tasks, seconds, [b""] * len(tasks)), idle=True)
        self.due = time.monotonic() + sum(seconds)

    def updates(self) -> list[tuple[int, Update | None]]:
        if time.monotonic() < self.due:
            return []
        self.due = float("inf")
        return [(0, self._update)]

    def wake(self) -> None:
        pass

    dismiss = wake


def serve(size: int) -> None:
    files.sync_data = lambda fd: None  # These stand for many machines, each with its own wait.
    files.sync_folder = lambda path: None
    found = open_farm(None)
    farm = FarmFolder(found.root, found.manifest, Disk(local=True))
    host = Host()
    host.process = host.process._replace(host="elsewhere")
    order, queue = count(), []
    for number in range(size):
        who, slot_pool = Incarnation(f"{number:04}", 1), TimedCrew()
        begin_incarnation(farm, who)
        files_of_slave = open_report(farm, who), open_heartbeat(farm, who), FlagFile(farm, who.id)
        joined = JoinedSlave(who, *files_of_slave)
        queue.append(
            (0.0, next(order), SlaveLoop(farm, host, SlaveSettings(), joined, slot_pool), slot_pool)
        )
    parent = os.getppid()
    while os.getppid() == parent:
        due, _, loop, slot_pool = heapq.heappop(queue)
        time.sleep(max(0.0, due - time.monotonic()))
        pause = max(loop.step(slot_pool.updates()), 0.02)
        heapq.heappush(
            queue, (min(time.monotonic() + pause, slot_pool.due), next(order), loop, slot_pool)
        )


if __name__ == "__main__":
    serve(int(sys.argv[1]))
