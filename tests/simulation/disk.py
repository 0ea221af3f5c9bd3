"""`Disk` on the simulated share.

Each call travels to the server, takes effect there, and travels back. Either way it can be
delayed, fail, or be where its process is frozen or killed.
"""

import errno
from contextlib import suppress

from greenlet import GreenletExit, getcurrent

from fsdispatch.core.heartbeat_timer import STALL_SECONDS
from fsdispatch.share.disk import FULL, Disk
from simulation.share import ABSENCE_SECONDS, RECALL_SECONDS, File, Folder, error

SYNC_SECONDS = 0.1
TOTAL_BYTES = 1 << 40
PASSING_ERRORS = (errno.ESTALE, errno.EAGAIN, errno.EHOSTDOWN)


class FakeWriter:
    def __init__(self, disk, path, key, file, durable):
        self._durable = durable
        self.path = path
        self.disk = disk
        self.unsynced = []
        self.in_flight = None
        self.hidden_as = None
        self._key = key
        self._file = None
        self._attach(file)

    def write(self, offset, data, *, sync):
        disk = self.disk
        try:
            if self._file is None:
                self._attach(disk.reach_for_writing(self.path, create=False)[1])
            if not (sync or disk.local):
                disk.pause(self.path, changes=True)
                self.unsynced.append((offset, data))
                return
            self.in_flight = offset, data
            disk.send(self.path, changes=True, unmounted=errno.ESTALE)
            whole = self.flush()
            if disk.local:
                disk.share.last_synced.setdefault(self._file, bytes(self._file.data))
                if self._durable:  # The kernel finishes the call, whatever becomes of the process.
                    self._file.synced_by = disk.world.now + SYNC_SECONDS
            if len(data) > 1 and disk.rng.random() < disk.share.lag:
                self._write_slowly(offset, data)
            self.in_flight = None
            whole = self._store(offset, data) and whole
            if sync:
                if disk.local:
                    disk.pause(self.path, changes=True)
                disk.share.last_synced.pop(self._file, None)
            if not whole:
                disk.world.counts["calls failed"] += 1
                raise error(disk.share.full_error, self.path)
            disk.reply(self.path, changes=True)
        except OSError as failure:
            self.in_flight = None
            if failure.errno not in FULL:
                disk.lost_descriptors.add(self._key)
                self.close()
            raise

    def flush(self):
        pending, self.unsynced = self.unsynced, []
        return sum(not self._store(*each) for each in pending) == 0

    def close(self):
        if self.unsynced:
            try:
                self.disk.send(self.path, changes=True)
            except OSError:
                self.unsynced.clear()
        self.release()

    def release(self):
        """As in the real one, an error that is reported only now is lost."""
        if self._file is not None:
            self.unsynced += filter(None, [self.in_flight])
            self.flush()
            self._file.tear = None
            self._file.writers.remove(self)
            self.disk.mount.writers.remove(self)
            self._file = self.in_flight = None
            if self.hidden_as in self.disk.share.nodes:
                self.disk.share.unlink(self.hidden_as)

    def _write_slowly(self, offset, data):
        """Readers see its start, and one of them may see its pages out of order."""
        disk, file = self.disk, self._file
        part = data[: disk.rng.randint(1, len(data))]
        before = bytes(file.data[offset : offset + len(part)])
        self._store(offset, part)
        file.tear = offset, offset + len(part), before
        disk.pause(self.path, changes=True, surely=True)
        file.tear = None

    def _attach(self, file):
        self._file = file
        file.writers.append(self)
        self.disk.mount.writers.append(self)

    def _store(self, offset, data):
        whole = self.disk.share.store(self._file, offset, data)
        self.disk.share.on_change(self._key)
        return whole


class FakeDisk(Disk):
    """With no process, it is an observer that no fault touches and that takes no time."""

    def __init__(self, mount, process=None):
        super().__init__(local=mount.local)
        self.mount = mount
        self.share = mount.share
        self.world = mount.share.world
        self.rng = self.world.rng
        self.lost_descriptors = set()
        self._process = process
        self._nodes = mount.share.nodes
        self._skip = len(mount.point)
        if process:
            process.on_death.append(self._close_files)

    def read(self, path, offset=0, size=1 << 16):
        key = self.send(path)
        file = self._find(key, path)
        if type(file) is Folder:
            raise error(errno.EISDIR, path)
        if not self.local:
            file = self._through_the_cache(key, file)
        data = bytes(file.data[offset : offset + size])
        if file.tear and not self.local:
            data = self._torn(file, offset, data)
        self.reply(path)
        return data

    def list(self, path):
        key = self.send(path)
        folder = self._find(key, path)
        if type(folder) is not Folder:
            raise error(errno.ENOTDIR, path)
        absent, names = self.mount.absent, [*folder.values()]
        for each in [each for each in absent if each.rpartition("/")[0] == key]:
            del absent[each]
        # Terms are fenced by listing the ledger, in which nothing is ever renamed.
        if names and not key.endswith("/ledger") and self._is_unlucky():
            self.rng.shuffle(names)
            names.pop()
        self.reply(path)
        return names

    def open(self, path, opening, mode=None, *, durable=False):
        key, file = self.reach_for_writing(path, create=True, exclusive=opening == "new")
        if opening == "replace":
            file.data.clear()
            self.share.last_synced.pop(file, None)
            file.tear = None
        self.share.on_change(key)
        # NFS repeats an exclusive creation safely, but the farm must not rely on that.
        is_unsafe = opening == "new" and key.startswith("/flags/")
        self.reply(path, changes=True, repeated=errno.EEXIST if is_unsafe else None)
        return FakeWriter(self, path, key, file, durable)

    def make_folder(self, path, mode=None):
        key = self.send(path, changes=True)
        if key in self._nodes:
            self.mount.absent.pop(key, None)
            raise error(errno.EEXIST, path)
        self._create(key, path, Folder())
        self.reply(path, changes=True, repeated=errno.EEXIST)

    def recall(self, path):
        if not self.local:
            with suppress(OSError):
                key = self.send(path, changes=True)
                self._recall(key, self._find(key, path), locks_folder=False)

    def sync_folder(self, path):
        pass

    def rename(self, source, target):
        key = self.send(source, changes=True)
        target_key = self.share.key(target[self._skip :])
        self._recall(key, self._find(key, source))
        self._recall(target_key, self._nodes.get(target_key))
        self._find(key, source)
        self._find(target_key.rpartition("/")[0], target)
        self.share.link(target_key, target.rpartition("/")[2], self.share.unlink(key))
        self.mount.absent.pop(target_key, None)
        self.mount.last_reads.pop(target_key, None)
        self.share.on_change(target_key)
        self.reply(source, changes=True, repeated=errno.ENOENT)

    def remove(self, path):
        try:
            key = self.send(path, changes=True)
            self._recall(key, self._find(key, path))
            file = self._find(key, path)
        except FileNotFoundError:
            return
        self.share.unlink(key)
        holder = next((each for each in file.writers if each.disk.mount is self.mount), None)
        if holder and self.share.kind != "smb" and not self.local:
            holder.hidden_as = self.share.keep_while_open(key, file)
        self.share.on_change(key)
        self.reply(path, changes=True)

    def remove_folder(self, path):
        key = self.send(path, changes=True)
        if self._find(key, path):
            raise error(errno.ENOTEMPTY, path)
        self.share.unlink(key)
        self.reply(path, changes=True, repeated=errno.ENOENT)

    def exists(self, path):
        try:
            self._find(self.send(path), path)
        except OSError:
            return False
        return True

    def size(self, path):
        return len(self.read(path, 0, TOTAL_BYTES))

    def space(self, path):
        self._find(self.send(path), path)
        is_visibly_full = self.share.is_full and self.share.full_error == errno.ENOSPC
        return 0 if is_visibly_full else TOTAL_BYTES // 2, TOTAL_BYTES

    # ---- The way there and back

    def pause(self, path, *, changes, surely=False):
        process, world = self._process, self.world
        if process is None:
            return
        if not process.alive:
            raise GreenletExit  # The run is over, and its threads are being unwound.
        if process.traps and process.spring_traps(path, changes):
            world.sleep(0)
        if surely or self.rng.random() < self.share.lag:
            world.sleep(self.rng.random() ** 3 * 0.1)

    def send(self, path, *, changes=False, unmounted=errno.ENOENT):
        self.pause(path, changes=changes)
        mount, world = self.mount, self.world
        if self._process and not self.local:
            thread = getcurrent()
            # The mount never comes back between a call that failed and the look at why it did.
            if world.now < mount.unmounted_until or thread.sees_no_mount:
                thread.sees_no_mount = True
                raise error(unmounted, path)
            while world.now < mount.cut_until:
                if mount.fails_fast:
                    raise error(errno.EHOSTDOWN, path)
                world.sleep(mount.cut_until - world.now)
            if self._is_unlucky():
                world.counts["calls failed"] += 1
                raise error(self.rng.choice(PASSING_ERRORS), path)
        if not path.startswith(mount.point):
            raise error(errno.ENOENT, path)
        return self.share.key(path[self._skip :])

    def reply(self, path, *, changes=False, repeated=None):
        """`repeated` is what the server says if the reply is lost and NFS sends the call again."""
        self.pause(path, changes=changes)
        if changes and self._is_unlucky():
            self.world.counts["calls failed"] += 1
            code = repeated if repeated and self.share.kind != "smb" else errno.EAGAIN
            raise error(code, path)

    def _is_unlucky(self):
        noise = self.share.noise
        return noise and not self.local and self.rng.random() < noise

    # ---- Names

    def reach_for_writing(self, path, *, create, exclusive=False):
        key = self.send(path, changes=True)
        if not exclusive:
            self._recall(key, self._nodes.get(key))
        if not create:
            return key, self._find(key, path)
        self._await_folder(key)
        self.mount.absent.pop(key, None)
        if key not in self._nodes:
            return key, self._create(key, path, File())
        if exclusive:
            raise error(errno.EEXIST, path)
        return key, self._nodes[key]

    def _find(self, key, path):
        absent, now = self.mount.absent, self.world.now
        part = key if absent else ""
        while part:
            if absent.get(part, 0) > now:
                raise error(errno.ENOENT, path)
            part = part.rpartition("/")[0]
        node = self._nodes.get(key)
        if node is None:
            while key.rpartition("/")[0] not in self._nodes:
                key = key.rpartition("/")[0]
            if not self.local:
                absent[key] = now + ABSENCE_SECONDS[self.share.kind]
            raise error(errno.ENOENT, path)
        return node

    def _create(self, key, path, node):
        share = self.share
        self._find(key.rpartition("/")[0], path)
        if share.is_full and self.rng.random() < 0.5:  # An empty file may need no new block.
            raise error(share.full_error, path)
        for other in share.mounts:  # SMB refuses a name that another machine has just read.
            if other is not self.mount and other.last_reads.get(key, (-1,))[0] > self.world.now - 1:
                raise error(errno.ENOENT, path)
        self.mount.absent.pop(key, None)
        return share.link(key, path.rpartition("/")[2], node)

    # ---- Caches

    def _through_the_cache(self, key, file):
        mount, now = self.mount, self.world.now
        if self.share.kind == "smb":  # A replaced file stays for as long as it is polled.
            when, earlier = mount.last_reads.get(key, (-1, None))
            file = earlier if when > now - 1 else file
            mount.last_reads[key] = now, file
        is_written_elsewhere = False
        for writer in file.writers:
            if writer.disk.mount is not mount:
                is_written_elsewhere = True
            elif writer.unsynced:
                writer.flush()
        if not is_written_elsewhere and mount not in file.delegates:
            file.delegates.append(mount)
        return file

    def _torn(self, file, offset, data):
        start, end, before = file.tear
        low, high = max(start, offset), min(end, offset + len(data))
        if low >= high:
            return data
        file.tear = None
        self.world.counts["reads torn"] += 1
        low = self.rng.randrange(low, high)
        high = self.rng.randint(low + 1, high)
        old = before[low - start : high - start].ljust(high - low, b"\0")
        return data[: low - offset] + old + data[high - offset :]

    def _recall(self, key, file, *, locks_folder=True):
        """Changing a file waits for each machine that was allowed to cache it."""
        if type(file) is not File or not file.delegates:
            return
        world, others = self.world, [each for each in file.delegates if each is not self.mount]
        away = max((each.cut_until for each in others), default=0) - world.now
        if (seconds := min(away, RECALL_SECONDS[self.share.kind])) > 0 and self._process:
            if locks_folder:
                self.mount.locked_folders[key.rpartition("/")[0]] = world.now + seconds
            self._block(key, seconds)
        file.delegates.clear()

    def _await_folder(self, key):
        until = self.mount.locked_folders.get(key.rpartition("/")[0], 0)
        if until > self.world.now:
            self._block(key, until - self.world.now)

    def _block(self, key, seconds):
        self.world.counts["calls blocked"] += 1
        process = self._process
        loop = getattr(process.service, "loop", None)
        is_serving = loop and not getattr(loop, "has_left", False)
        if key in self.lost_descriptors:  # It has no choice but to open that file again.
            process.fall_sick()
        elif is_serving and seconds > STALL_SECONDS and getcurrent() is process.main_thread:
            process.stalled_at = key
        self.world.sleep(seconds)

    def _close_files(self):
        for writer in [each for each in self.mount.writers if each.disk is self]:
            if writer.unsynced or writer.in_flight:
                self.mount.after_the_cut(writer.release)
            else:
                writer.release()
