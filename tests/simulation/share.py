"""A file server, and each machine's mount of it. Paths here start at the top of the export."""

import errno
import os
from math import inf

from filelock import Timeout

from simulation.world import Process, this_process

KINDS = ("nfs3", "nfs4", "smb")
RECALL_SECONDS = {"nfs3": 0.0, "nfs4": 104.0, "smb": 1.4}  # From a machine that is cut off.
ABSENCE_SECONDS = {"nfs3": 54.0, "nfs4": 54.0, "smb": 1.0}


def error(code, path):
    return OSError(code, os.strerror(code), path)


class File:
    def __init__(self):
        self.data = bytearray()
        self.writers = []
        self.delegates = []  # Mounts that read it while no other had it open for writing.
        self.synced_by = inf  # When a sync that is under way will have ended.
        self.tear = None  # Of a write that has not returned: from, to, and what was there.


class Folder(dict):
    """The names in it, by their paths."""


class Share:
    def __init__(self, world, kind):
        self.world = world
        self.kind = kind
        self.nodes = {"": Folder()}
        self.mounts = []
        self.noise = 0.0  # How often a call fails, or a listing misses a name.
        self.lag = 0.0  # How often other threads get a turn around a call.
        self.full_until = 0.0
        self.full_error = errno.ENOSPC
        self.locks = "work"  # Or "do nothing", or "go stale".
        self.lock_holder = None
        self.on_change = lambda path: None
        self.last_synced = {}  # Of each file that the server's own processes have not synced.
        self.lost_lines = []  # Of the ledger, which a power cut took between a write and its sync.
        self._deleted = 0

    @property
    def is_full(self):
        return self.world.now < self.full_until

    def key(self, path):
        return path.lower() if self.kind == "smb" else path

    def link(self, key, name, node):
        self.nodes[key] = node
        self.nodes[key.rpartition("/")[0]][key] = name
        return node

    def unlink(self, key):
        del self.nodes[key.rpartition("/")[0]][key]
        return self.nodes.pop(key)

    def keep_while_open(self, key, file):
        """NFS gives a deleted file another name until it is closed."""
        self._deleted += 1
        name = f".nfs{self._deleted:08x}"
        hidden = f"{key.rpartition('/')[0]}/{name}"
        self.link(hidden, name, file)
        return hidden

    def lose_unsynced_writes(self):
        """Names survive, as they do in a journal. A file may keep its new length, as zeros."""
        for file in [each for each in self.last_synced if each.synced_by < self.world.now]:
            del self.last_synced[file]
        for key, file in self.nodes.items():
            if "/ledger/" in key and file in self.last_synced:
                self.lost_lines += bytes(file.data).splitlines()[
                    self.last_synced[file].count(b"\n") :
                ]
        for file, content in self.last_synced.items():
            self.world.counts["files that lost unsynced writes"] += 1
            file.data[:] = content.ljust(self.world.rng.choice([0, len(file.data)]), b"\0")
        self.last_synced.clear()

    def store(self, file, offset, data):
        """False if there was no room for all of it."""
        content, whole = file.data, True
        if self.is_full and offset + len(data) > len(content):
            room = max(0, len(content) - offset) + self.world.rng.choice([0, 0, 0, len(data) // 2])
            data, whole = data[: min(room, len(data) - 1)], False
        if data:
            content.extend(bytes(max(0, offset - len(content))))
            content[offset : offset + len(data)] = data
        return whole


class Mount:
    """One machine's view. A local one is on the server itself, with no cache and no network."""

    def __init__(self, share, machine, *, local=False):
        self.share = share
        self.machine = machine
        self.local = local
        self.point = f"/mnt/{machine.name}"
        self.cut_until = 0.0
        self.fails_fast = False  # While cut off, calls fail rather than hang.
        self.unmounted_until = 0.0
        self.absent = {}  # Until when each name is believed to be missing.
        self.last_reads = {}  # Over SMB: when each name was last read, and its file.
        self.locked_folders = {}  # By a call that waits for a delegation, until when.
        self.writers = []
        machine.mount = self
        share.mounts.append(self)

    def cut(self, seconds, *, fails_fast=False):
        share = self.share
        self.cut_until = max(self.cut_until, share.world.now + seconds)
        self.fails_fast = fails_fast
        if share.kind == "smb" and share.lock_holder and share.lock_holder.mount is self:
            share.lock_holder = None  # And its holder is not told.

    def forget_everything(self):
        self.absent.clear()
        self.last_reads.clear()
        for writer in self.writers:
            writer.unsynced.clear()
            writer.in_flight = None
        holder = self.share.lock_holder
        if holder and holder.mount is self and self.share.locks == "go stale":
            holder.is_stale = True

    def after_the_cut(self, call):
        """What the kernel still sends for a process that has died."""
        world = self.share.world

        def finish():
            world.sleep(max(0.0, self.cut_until - world.now))
            call()

        Process(self.machine, "kernel").spawn(finish)


class Lock:
    """Stands in for filelock.FileLock."""

    def __init__(self, path, **_):
        self._path = path
        self.mount = this_process().machine.mount
        self.is_stale = False

    def acquire(self, blocking):
        share = self.mount.share
        if share.locks == "do nothing":
            return
        if share.lock_holder:
            raise Timeout(self._path)
        share.lock_holder = self
        this_process().on_death.append(self.release)

    def release(self):
        if self.mount.share.lock_holder is self and not self.is_stale:
            self.mount.share.lock_holder = None
