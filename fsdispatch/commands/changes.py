"""Compares the records of a job's results with the files, programs and variables of today.

What the job's own tasks wrote does not make them out of date. A file that they wrote counts as an
input only if some task read it while no task was writing it. A product that someone has edited by
hand is left alone. Running a task again may damage a file that it edited in place, so there a
change that might not concern the task is a doubt, which the user must settle.
"""

import glob
import os
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from typing import NamedTuple

from fsdispatch.commands.environment import PYTHON, Environment
from fsdispatch.commands.folders import belongs_to_a_tool, is_by_product, is_skipped_folder
from fsdispatch.commands.stamps import digest_of, stamp_at, stamp_from
from fsdispatch.core.origin import GONE, Origin, Stamp
from fsdispatch.system import files

_MARGIN_SECONDS = 0.05
_LATE_SECONDS = 2.0  # A share may date a write this long after its task has ended.


class Evidence(NamedTuple):
    origin: Origin
    tasks: Iterable[int]  # These tasks' results still count. If none does, only the writes matter.
    is_from_here: bool = True  # It was taken on this machine.
    has_our_variables: bool = True  # Its tasks would get this process's variables if run again.


class Present:
    """The files of a job's folder as they are now. Each is looked at once."""

    def __init__(self, base: str, environment: Environment, *, is_shared: bool = True) -> None:
        self.base = base
        self.environment = environment
        self._is_local_disk = cache(files.is_local_disk)
        self._on_share = not self._is_local_disk(base)
        self._is_shared = is_shared or self._on_share
        self._refresh = cache(files.refresh_folder)
        self.stamp = lru_cache(1 << 16)(self._stamp)
        self._digest = lru_cache(1 << 12)(digest_of)
        self.matches = lru_cache(1 << 10)(self._matches)

    def path(self, name: bytes) -> str:
        return os.path.normpath(os.path.join(self.base, os.fsdecode(name)))

    def is_shared(self, name: bytes) -> bool:
        """Say whether other machines have the same file under this name."""
        if os.path.isabs(name):
            return not self._is_local_disk(os.path.dirname(self.path(name)))
        return self._is_shared

    def holds(self, name: bytes, then: Stamp) -> bool:
        now = self.stamp(name)
        is_alike = then.has_same_size_and_time(now)
        if not then.digest or (is_alike and then.changed == now.changed):
            return is_alike
        may_be_same = is_alike or (then.is_code and then.size == now.size)
        return may_be_same and then.digest == self._digest(self.path(name))

    def may_be_newer(self, name: bytes, moment: float) -> bool:
        """Say whether a file may have come into its folder since a moment."""
        if self.stamp(name).changed / 1e6 <= moment:
            return False
        try:
            return os.stat(os.path.dirname(self.path(name))).st_ctime > moment
        except OSError:
            return True

    def changed_below(self, folder: str, since: float) -> Iterator[tuple[float, str]]:
        """Yield the time and path of each file that has changed since then."""
        with suppress(OSError):
            entries = files.list_afresh(folder)
            for entry in () if belongs_to_a_tool([each.name for each in entries]) else entries:
                if entry.is_dir(follow_symlinks=False):
                    if not is_skipped_folder(entry.path):
                        yield from self.changed_below(entry.path, since)
                elif entry.is_file() and not entry.name.startswith("."):
                    stamp = stamp_from(entry.stat())
                    if (moment := max(stamp.changed, stamp.modified) / 1e6) > since:
                        yield moment, entry.path

    def _stamp(self, name: bytes) -> Stamp:
        path = self.path(name)
        on_share = self.is_shared(name) if os.path.isabs(name) else self._on_share
        if on_share:
            self._refresh(os.path.dirname(path))
        return stamp_at(path, on_share=on_share)

    def _matches(self, pattern: bytes) -> list[bytes]:
        if self._on_share:
            self._refresh(os.path.dirname(self.path(pattern)))
        found = glob.iglob(os.fsdecode(pattern), root_dir=self.base, recursive=True)
        return [os.fsencode(os.path.normpath(each).replace(os.sep, "/")) for each in found]


class Spans:
    """Some periods of time."""

    __slots__ = ("_is_merged", "_spans")

    def __init__(self) -> None:
        self._spans: list[tuple[float, float]] = []
        self._is_merged = True

    def add(self, start: float, end: float) -> None:
        self._spans.append((start, end))
        self._is_merged = len(self._spans) == 1

    def overlap(self, start: float, end: float) -> bool:
        spans = self._merged()
        index = bisect_left(spans, (end,))
        return index > 0 and spans[index - 1][1] >= start

    def is_alone(self, start: float, end: float) -> bool:
        """Say whether one of these periods is extended by no other."""
        spans = self._merged()
        index = bisect_left(spans, (start, end))
        return spans[index : index + 1] == [(start, end)]

    def _merged(self) -> list[tuple[float, float]]:
        if not self._is_merged:
            merged: list[tuple[float, float]] = []
            for start, end in sorted(self._spans):
                if merged and start <= merged[-1][1]:
                    merged[-1] = merged[-1][0], max(end, merged[-1][1])
                else:
                    merged.append((start, end))
            self._spans, self._is_merged = merged, True
        return self._spans


class Product:
    """All the writes that one job has made to one file."""

    __slots__ = ("ended", "first_end", "is_appended", "last", "last_start", "spans")

    def __init__(self) -> None:
        self.last = GONE
        self.ended = self.last_start = 0.0
        self.first_end = float("inf")
        self.spans = Spans()
        self.is_appended = False

    @property
    def was_written_once(self) -> bool:
        """Several records hold one write if their tasks ran side by side."""
        return self.last_start <= self.first_end


def products_of(origins: Iterable[Origin]) -> dict[bytes, Product]:
    products: dict[bytes, Product] = {}
    for origin in origins:
        for name, stamp in origin.written.items():
            product = products.get(name) or products.setdefault(name, Product())
            product.spans.add(origin.started, origin.ended)
            product.first_end = min(product.first_end, origin.ended)
            product.last_start = max(product.last_start, origin.started)
            product.is_appended |= name in origin.appended
            if origin.ended >= product.ended:
                product.last, product.ended = stamp, origin.ended
    return products


def _code_of(origin: Origin) -> frozenset[bytes]:
    return frozenset([*origin.programs, *(n for n, each in origin.read.items() if each.is_code)])


def _is_at_an_end(origin: Origin, stamp: Stamp) -> bool:
    """Say whether a file was written just as a task began or ended, as few users' edits are."""
    moment = stamp.changed / 1e6
    return min(moment - origin.started, origin.ended - moment) < _LATE_SECONDS


class Doubt(NamedTuple):
    """A file has changed, and only the user knows whether this task should run again."""

    task: int
    changed: bytes
    edited: bytes  # The task edited this file in place.


class Changes:
    """Judges a job's records. `evidence` is called often, so that they need not fit in memory.

    It yields the oldest first. `is_listed` says whether a task was in the job's last listing.
    """

    def __init__(
        self,
        present: Present,
        evidence: Callable[[], Iterable[Evidence]],
        is_listed: Callable[[int], bool] = lambda _: True,
    ) -> None:
        self.reasons: dict[int, str] = {}  # It says why each task's result is out of date.
        self.changed: Counter[bytes] = Counter()  # It counts the records of each changed input.
        self.replaced: dict[bytes, list[int]] = {}  # Something else has written these products.
        self.present = present
        self._evidence = evidence
        self._is_listed = is_listed
        self._runs = Spans()
        self._readers: dict[bytes, list[int]] = {}  # They read a product while no task wrote it.
        # These count records by the code that they ran, and the second by a product that they read.
        self._records: Counter[frozenset[bytes]] = Counter()
        self._reads: Counter[tuple[bytes, frozenset[bytes]]] = Counter()
        self._sole_edits: Counter[tuple[bytes, frozenset[bytes]]] = Counter()
        self._edited: dict[bytes, bool] = {}  # It is true if an edit came at an end of its task.
        self._during: list[tuple[bytes, Stamp, Evidence]] = []
        self._disputed: list[tuple[bytes, bytes, Evidence]] = []
        self._makers: dict[tuple[int, bytes], Origin] = {}  # These older attempts left a product.
        self._unwatched: dict[bytes, list[Evidence]] = {}
        self.products = products_of(self._note_runs())
        for each in evidence():
            if each.tasks:
                self._judge(each)
            else:
                self._note_maker(each.origin)
        for name, stamp, each in self._during:
            self._judge_read_of_product(name, stamp, each)

    def blame(self, tasks: Iterable[int], reason: str) -> None:
        for task in tasks:
            self.reasons.setdefault(task, reason)

    def blame_returning_tasks(self) -> None:
        """While a line was out of the list, another line may have written the same file."""
        absent: list[tuple[int, bytes, Stamp]] = []
        versions: dict[bytes, set[Stamp]] = {}  # These are a few of those that listed tasks left.
        for each in self._evidence() if self.products else ():
            origin = each.origin
            for name, stamp in origin.written.items():
                product = self.products[name]
                if product.was_written_once or product.is_appended or product.last == GONE:
                    continue
                for task in each.tasks:
                    if self._is_listed(task):
                        if len(versions.setdefault(name, set())) < 3:
                            versions[name].add(stamp)
                    elif stamp != product.last and origin.read.get(name, stamp) == stamp:
                        absent.append((task, name, stamp))
        for task, name, stamp in absent:
            if len(versions.get(name, set()) - {stamp}) < 2:  # Otherwise the tasks share the file.
                self.blame([task], f"{os.fsdecode(name)} was overwritten by another task")

    def blame_readers_of_products(self) -> None:
        """A task that has read what another is about to make again must run again too."""
        unsettled, count = set(self._readers), 0
        while unsettled and count < (count := len(self.reasons)):
            for each in self._evidence():
                names = unsettled.intersection(each.origin.written)
                if names and any(t in self.reasons and self._is_listed(t) for t in each.tasks):
                    unsettled -= names
                    for name in sorted(names):
                        self.blame(self._readers[name], f"{os.fsdecode(name)} is to be made again")

    def doubts(self, accepted: float) -> list[Doubt]:
        """Return the doubts about edits in place that have arisen after `accepted`."""
        return [
            Doubt(task, changed, edited)
            for changed, edited, each in self._disputed
            if max(each.origin.ended, self.present.stamp(changed).changed / 1e6) > accepted
            for task in each.tasks
            if task not in self.reasons and self._is_listed(task)
        ]

    def unseen(self, accepted: float, is_harmless: Callable[[str], bool]) -> list[str]:
        """Return the files that changed after `accepted`, and that a kept task may have read."""
        present, found = self.present, list[str]()
        written = set(map(present.path, self.products)) if self._unwatched else set()
        for folder, records in self._unwatched.items():
            kept = (each for each in records if any(t not in self.reasons for t in each.tasks))
            if (since := min((each.origin.started for each in kept), default=None)) is None:
                continue
            for moment, path in present.changed_below(present.path(folder), max(since, accepted)):
                is_own = path in written or self._runs.overlap(moment - _LATE_SECONDS, moment)
                if not (is_own or is_by_product(path) or is_harmless(path)):
                    found.append(path)
        return list(dict.fromkeys(found))

    def _note_runs(self) -> Iterator[Origin]:
        for each in self._evidence():
            self._runs.add(each.origin.started, each.origin.ended)
            yield each.origin

    def _note_maker(self, origin: Origin) -> None:
        for name, stamp in origin.written.items() if origin.read else ():
            if stamp != GONE and stamp == self.products[name].last:
                self._makers.update({(task, name): origin for task in origin.tasks})

    def _judge(self, each: Evidence) -> None:
        origin, products = each.origin, self.products
        code = _code_of(origin) if products else frozenset()
        self._records[code] += 1
        if origin.sole_edit:
            self._sole_edits[origin.sole_edit, code] += 1
        for name, stamp in origin.read.items():
            if product := products.get(name):
                self._reads[name, code] += 1
                if name in origin.written or product.spans.overlap(origin.started, origin.ended):
                    self._during.append((name, stamp, each))
                    if (own := origin.written.get(name, stamp)) != stamp:
                        self._edited[name] = self._edited.get(name) or _is_at_an_end(origin, own)
                    continue
                self._readers.setdefault(name, []).extend(each.tasks)
                if product.last == GONE == self.present.stamp(name):  # It was used up.
                    continue
            self._judge_read(name, stamp, each)
        for name, stamp in origin.maybe_read.items():
            if name in products:
                self._judge_reused_product(name, each)
            elif stamp != GONE or not is_by_product(self.present.path(name)):
                self._judge_read(name, stamp, each)
        for name, stamp in origin.written.items():
            if stamp != GONE:
                self._judge_product(name, each)
        if reason := self._changed_setting(each) or self._new_match(origin):
            self.blame(each.tasks, reason)
        for folder in origin.unwatched:
            self._unwatched.setdefault(folder, []).append(each)

    def _judge_read(self, name: bytes, stamp: Stamp, each: Evidence) -> None:
        present = self.present
        if present.holds(name, stamp):
            return
        now = present.stamp(name)
        # Another machine may have had a file of its own there, so only a later change counts.
        if each.is_from_here or present.is_shared(name) or now.changed / 1e6 > each.origin.started:
            self.changed[name] += 1
            what = "is gone" if now == GONE else "is new" if stamp == GONE else "changed"
            self._blame_for_file(name, what, each, is_certain=stamp.is_code)

    def _blame_for_file(self, name: bytes, what: str, each: Evidence, *, is_certain: bool) -> None:
        """A file may have been a neighbour's, and that must not make a task repeat an edit."""
        origin = each.origin
        is_alone = name not in self.products and self._runs.is_alone(origin.started, origin.ended)
        if not (is_certain or is_alone):
            for edited in origin.written.keys() & origin.read.keys() - {name}:
                product = self.products[edited]
                is_edit = origin.written[edited] not in (GONE, origin.read[edited])
                if is_edit and product.was_written_once and self._stands(edited):
                    self._disputed.append((name, edited, each))
                    return
        self.blame(each.tasks, f"{os.fsdecode(name)} {what}")

    def _stands(self, name: bytes) -> bool:
        """Say whether a product is there, as the job left it."""
        last = self.products[name].last
        return last != GONE and self.present.holds(name, last)

    def _judge_read_of_product(self, name: bytes, stamp: Stamp, each: Evidence) -> None:
        present, last, own = self.present, self.products[name].last, each.origin.written.get(name)
        if own in (None, stamp):
            is_replaced = name in self._readers and not present.holds(name, last)
            is_edited = name in self._edited and self._has_twin(name, each)
            if name in self.changed or is_replaced or is_edited:
                self._judge_read(name, stamp, each)
        elif not present.holds(name, last):
            # The task edited it in place. It may have been replaced since, or edited by hand.
            now = present.stamp(name)
            is_restored = now.size == stamp.size != last.size or now.has_same_size_and_time(stamp)
            if last == GONE or is_restored:
                self.blame(each.tasks, f"{os.fsdecode(name)} changed")
            elif now != GONE:
                self._disputed.append((name, name, each))
        elif last != GONE:
            self._judge_who_edited(name, stamp, each)

    def _judge_who_edited(self, name: bytes, stamp: Stamp, each: Evidence) -> None:
        """A user's edit seems to be a task's own if the task was writing at that moment."""
        is_single_edit = self.products[name].was_written_once
        if self._has_twin(name, each) or (stamp.is_code and name in self.changed):
            self._judge_read(name, stamp, each)
        elif name in self.changed or (is_single_edit and not self._edited[name]):
            self._disputed.append((name, name, each))

    def _has_twin(self, name: bytes, each: Evidence) -> bool:
        """Say whether a file was written once, though two tasks with the same code have read it."""
        if not self.products[name].was_written_once:
            return False
        code = _code_of(each.origin)
        # A user who looks at a file during the run seems to be only some of the tasks.
        is_read_by_all = (
            name in self._readers and self._reads[name, code] == self._records[code] > 1
        )
        return is_read_by_all or self._sole_edits[name, code] > 1

    def _judge_product(self, name: bytes, each: Evidence) -> None:
        present, last = self.present, self.products[name].last
        if last == GONE or not (each.is_from_here or present.is_shared(name)):
            return
        if present.stamp(name) == GONE:
            self._blame_for_file(name, "is gone", each, is_certain=False)
        elif not present.holds(name, last):
            self.replaced.setdefault(name, []).extend(each.tasks)

    def _judge_reused_product(self, name: bytes, each: Evidence) -> None:
        """A task such as `make` may find its product up to date, and then open no source."""
        origin = each.origin
        for maker in filter(None, (self._makers.get((task, name)) for task in each.tasks)):
            self._judge_product(name, each)
            for source in maker.read.keys() - self.products.keys():
                if self.present.stamp(source).changed / 1e6 > origin.started:
                    self._judge_read(source, maker.read[source], each)

    def _changed_setting(self, each: Evidence) -> str:
        origin, environment = each.origin, self.present.environment
        if not each.has_our_variables:
            return ""
        for name, digest in origin.variables.items():
            if environment.digest(name, origin.salt) != digest:
                return f"${name} changed"
        for word, path in origin.programs.items():
            if environment.own_program(os.fsdecode(word)) != os.fsdecode(path):
                return f"another {'Python' if word == PYTHON.encode() else os.fsdecode(word)}"
        return ""

    def _new_match(self, origin: Origin) -> str:
        for pattern in origin.patterns:
            for name in self.present.matches(pattern):
                is_known = name in origin.read or name in origin.maybe_read or name in self.products
                if is_known or is_by_product(self.present.path(name)):
                    continue
                if self.present.may_be_newer(name, origin.started - _MARGIN_SECONDS):
                    return f"{os.fsdecode(name)} is new"
        return ""
