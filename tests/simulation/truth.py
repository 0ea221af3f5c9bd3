"""What really happened in a run, for the checks to compare with what the farm says."""

from fsdispatch.share.farm import FORMAT, FarmFolder, Manifest
from simulation.disk import FakeDisk
from simulation.world import Violation


def require(condition, guarantee, *facts):
    if not condition:
        raise Violation(f"{guarantee}: {' '.join(map(str, facts))}")


class Attempt:
    def __init__(self, process, chunk, item):
        self.process = process  # The slave's.
        self.task, self.input, _, _, self.stamp = item
        self.words = self.input.decode().rpartition("/")[2].split("-")
        self.key = chunk.setup.token, self.task, chunk.setup.slave, chunk.ticket
        self.name = f"{chunk.setup.token}-{chunk.setup.slave}-{chunk.ticket}"
        self.options, self.gpus = chunk.setup.spec.options, chunk.gpus
        self.values = chunk.values.get(self.task, {})
        self.output = {"out": b"", "err": b""}
        self.succeeded = None  # Until it has ended by itself.
        self.effect = None
        self.lost_its_slot = False


class Truth:
    def __init__(self, key):
        self.key = key
        self.attempts = {}
        self.acknowledged = {}  # The last request that each feed was told is stored.
        self.listings = {}  # The inputs that each feed sent.
        self.committed = {}  # The last record that each term's master acted on.
        self.views = {}  # The records that each reader of the ledger was given.

    def farm_for(self, mount, process=None):
        disk = FakeDisk(mount, process)
        return FarmFolder(f"{mount.point}/flags", Manifest(FORMAT, "simulated"), disk, self.key)

    def begin(self, attempt):
        earlier = self.attempts.get(attempt.key)
        require(not earlier or earlier.lost_its_slot, "no needless rerun", attempt.key, "ran twice")
        self.attempts[attempt.key] = attempt
