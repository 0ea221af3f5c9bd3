"""Compares the records of a job's results with the files, programs and variables of today.

What the job's own tasks wrote does not make them out of date. A file that they wrote counts as an
input only if some task read it while no task was writing it. A product that someone has edited by
hand is left alone.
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
from fsdispatch.commands.folders import belongs_to_a_tool, is_result_file, is_skipped_folder
from fsdispatch.commands.stamps import digest_of, stamp_at, stamp_from
from fsdispatch.core.origin import GONE, Origin, Stamp
from fsdispatch.system import files

_MARGIN_SECONDS = 0.05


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

    def __len__(self) -> int:
        """Count the periods that are apart from each other."""
        return len(self._merged())

    def add(self, start: float, end: float) -> None:
        self._spans.append((start, end))
        self._is_merged = len(self._spans) == 1

    def overlap(self, start: float, end: float) -> bool:
        spans = self._merged()
        index = bisect_left(spans, (end,))
        return index > 0 and spans[index - 1][1] >= start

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

    __slots__ = ("ended", "is_appended", "last", "spans")

    def __init__(self) -> None:
        self.last = GONE
        self.ended = 0.0
        self.spans = Spans()
        self.is_appended = False

    @property
    def is_log(self) -> bool:
        return self.is_appended or len(self.spans) > 1


def products_of(origins: Iterable[Origin]) -> dict[bytes, Product]:
    products: dict[bytes, Product] = {}
    for origin in origins:
        for name, stamp in origin.written.items():
            product = products.get(name) or products.setdefault(name, Product())
            product.spans.add(origin.started, origin.ended)
            product.is_appended |= name in origin.appended
            if origin.ended >= product.ended:
                product.last, product.ended = stamp, origin.ended
    return products


class Changes:
    """Judges a job's records. `evidence` is called twice, so that they need not fit in memory."""

    def __init__(self, present: Present, evidence: Callable[[], Iterable[Evidence]]) -> None:
        self.reasons: dict[int, str] = {}  # It says why each task's result is out of date.
        self.changed: Counter[bytes] = Counter()  # It counts the records of each changed input.
        self.replaced: dict[bytes, list[int]] = {}  # Something else has written these products.
        self.present = present
        self._runs = Spans()
        self._apart: set[bytes] = set()  # A task read these products while none wrote them.
        self._during: list[tuple[bytes, Stamp, Evidence]] = []
        self._disputed: list[tuple[bytes, Evidence]] = []
        self._unwatched: dict[bytes, list[Evidence]] = {}
        self.products = products_of(each.origin for each in evidence())
        for each in evidence():
            self._runs.add(each.origin.started, each.origin.ended + 2.0)
            if each.tasks:
                self._judge(each)
        for name, stamp, each in self._during:
            self._judge_read_of_product(name, stamp, each)

    def blame(self, tasks: Iterable[int], reason: str) -> None:
        for task in tasks:
            self.reasons.setdefault(task, reason)

    def doubts(self, accepted: float, is_harmless: Callable[[str], bool]) -> list[str]:
        """Return the files that changed after `accepted`, and that a kept task may have read."""

        def is_open(each: Evidence) -> bool:
            return any(task not in self.reasons for task in each.tasks)

        present = self.present
        found = [
            present.path(name)
            for name, each in self._disputed
            if each.origin.ended > accepted and is_open(each)
        ]
        written = set(map(present.path, self.products)) if self._unwatched else set()
        for folder, records in self._unwatched.items():
            starts = (each.origin.started for each in records if is_open(each))
            if (since := min(starts, default=None)) is not None:
                found += (
                    path
                    for moment, path in present.changed_below(
                        present.path(folder), max(since, accepted)
                    )
                    if not (self._runs.overlap(moment, moment) or path in written)
                    and not (is_result_file(path) or "__pycache__" in path or is_harmless(path))
                )
        return list(dict.fromkeys(found))

    def _judge(self, each: Evidence) -> None:
        origin, products = each.origin, self.products
        for name, stamp in origin.read.items():
            if name in products:
                if name in origin.written or products[name].spans.overlap(
                    origin.started, origin.ended
                ):
                    self._during.append((name, stamp, each))
                    continue
                self._apart.add(name)
                if products[name].last == GONE == self.present.stamp(name):  # It was used up.
                    continue
            self._judge_read(name, stamp, each)
        for name, stamp in origin.maybe_read.items():
            if name not in products:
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
            self.blame(each.tasks, f"{os.fsdecode(name)} {'is gone' if now == GONE else 'changed'}")

    def _judge_read_of_product(self, name: bytes, stamp: Stamp, each: Evidence) -> None:
        present, last = self.present, self.products[name].last
        own = each.origin.written.get(name)
        is_edit_in_place = own is not None and own != stamp
        is_input = name in self.changed or (name in self._apart and not is_edit_in_place)
        was_replaced = is_edit_in_place and not present.holds(name, last)
        if is_input or was_replaced:
            self._judge_read(name, stamp, each)
        elif is_edit_in_place and name in self._apart:
            self._disputed.append((name, each))

    def _judge_product(self, name: bytes, each: Evidence) -> None:
        present, last = self.present, self.products[name].last
        if last == GONE or not (each.is_from_here or present.is_shared(name)):
            return
        if present.stamp(name) == GONE:
            self.blame(each.tasks, f"{os.fsdecode(name)} is gone")
        elif not present.holds(name, last):
            self.replaced.setdefault(name, []).extend(each.tasks)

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
                if is_known or is_result_file(self.present.path(name)):
                    continue
                if self.present.stamp(name).changed / 1e6 > origin.started - _MARGIN_SECONDS:
                    return f"{os.fsdecode(name)} is new"
        return ""
