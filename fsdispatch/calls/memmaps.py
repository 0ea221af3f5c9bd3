"""An array that is backed by a `numpy.memmap` goes to a call as its file, or as a copy.

A writable map is sent as a reference to its file. The processes of one machine share the file's
pages, so a call there may write. Another machine has its own copy of each page and writes it back
whole, over what others wrote beside it, so a call there may only read. Any other map is copied.
"""

import mmap
import os
import sys
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from fsdispatch.core.spec import PortablePath
from fsdispatch.share.farm import FarmFolder
from fsdispatch.stored_names import stored_as
from fsdispatch.system import files, mappings, process_id

_REMEDY = "Return the values from the call, and write them to the array in the client"


@stored_as("MappedFile")
class MappedFile(NamedTuple):
    path: PortablePath
    opener: process_id.ProcessId
    inode: int
    is_on_share: bool  # Other machines see a write only after a flush.


class _CallMaps:
    """It notes the maps that the running call has been given."""

    def __init__(self) -> None:
        self.farm: FarmFolder | None = None  # It is set only in a worker.
        self.unflushed: list[Any] = []
        self.why_read_only = ""

    def flush(self) -> None:
        while self.unflushed:
            self.unflushed.pop().flush()

    def explain(self, error: BaseException) -> None:
        """Add the cause and the remedy to numpy's refusal of a write."""
        if self.why_read_only and type(error) in (ValueError, TypeError):
            text = str(error)
            if "read-only" in text or "writ" in text:
                error.args = (f"{text}: {self.why_read_only}. {_REMEDY}.",)


call_maps = _CallMaps()
_files: WeakKeyDictionary[mmap.mmap, MappedFile | None] = WeakKeyDictionary()


def backing_map(value: Any) -> Any:
    """Return the `numpy.memmap` whose memory the value is a view of, or None."""
    numpy = sys.modules.get("numpy")
    if numpy is None or not isinstance(value, numpy.ndarray) or not value.size:
        return None
    while value is not None:
        base = value.obj if isinstance(value, memoryview) else getattr(value, "base", None)
        if isinstance(base, mmap.mmap):
            return value if isinstance(value, numpy.memmap) else None
        value = base
    return None


def mapped_record(value: Any) -> Any:
    """Return one record of a structured memmap as an array that views it, or else None."""
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(value, numpy.void):
        array = numpy.asarray(value)
        return None if backing_map(array) is None else array
    return None


def is_basic(array: Any) -> bool:
    """Say whether an array has nothing but its data, unlike a masked array, for example."""
    numpy = sys.modules["numpy"]
    return type(array) in (numpy.ndarray, numpy.memmap)


def plain_copy(array: Any) -> Any:
    return sys.modules["numpy"].array(array)


def reduce_to_reference(array: Any, whole: Any, farm: FarmFolder) -> tuple[Any, ...] | None:
    """Describe an array by its place in its file, or return None if it must be copied."""
    if whole.base not in _files:
        _files[whole.base] = _identify(whole, farm)
    file = _files[whole.base]
    if file is None or (
        process_id.is_local(file.opener) and not _is_file(file.path.absolute, file)
    ):
        return None
    if file.is_on_share and whole.flags.writeable:
        whole.flush()
    reaches = [(n - 1) * step for n, step in zip(array.shape, array.strides, strict=True)]
    before = -sum(each for each in reaches if each < 0)
    size = sum(map(abs, reaches)) + array.itemsize
    start = whole.offset + _address(array) - _address(whole) - before
    layout = array.shape, array.dtype, before, array.strides
    attributes = {} if type(array) is type(whole) else _attributes(getattr(array, "__dict__", {}))
    return open_view, (file, start, size, type(array), layout, array.flags.writeable, attributes)


def why_copy_is_read_only(array: Any, whole: Any, *, is_result: bool) -> str | None:
    """Return the reason, "" if numpy's own message is enough, or None if a call may write."""
    if not array.flags.writeable:
        return ""
    if whole.mode == "c":
        return None
    if is_result:
        return "this numpy.memmap is another call's result, and so a copy with no file"
    return "this numpy.memmap is a copy, because its file was deleted, moved or never named"


@stored_as("open_memmap")
def open_view(
    file: MappedFile,
    start: int,
    size: int,
    kind: type,
    layout: tuple[Any, ...],
    writable: bool,
    attributes: dict[str, Any],
) -> Any:
    import numpy

    path = file.path.absolute
    if not process_id.is_local(file.opener):
        whole = _map_on_another_machine(file, start, size)
        call_maps.why_read_only = (
            f"only calls on {file.opener.host} may write to the numpy.memmap of {path}, because "
            "machines would overwrite each other's pages"
        )
    elif _is_file(path, file):
        whole = numpy.memmap(path, "u1", "r+" if writable else "r", start, size)
        if writable and file.is_on_share:
            call_maps.unflushed.append(whole)
    else:
        raise FileNotFoundError(
            f"{path} was deleted or replaced before a call could open its numpy.memmap. "
            "Keep the file until the calls have ended."
        )
    _files[whole.base] = file
    shape, dtype, offset, strides = layout
    view: Any = numpy.ndarray(shape, dtype, whole, offset, strides).view(kind)
    if kind is numpy.memmap:
        view.__array_finalize__(whole)  # This gives it the file's name and mode.
    if attributes:
        vars(view).update(attributes)
    return view


@stored_as("memmap_copy")
def copy_for_call(data: Any, kind: type, why_read_only: str | None) -> Any:
    """Load a copied map. In a call it is read-only if a write would seem to reach the file."""
    view = data.view(kind)
    if why_read_only is not None and call_maps.farm:
        view.flags.writeable = False
        call_maps.why_read_only = why_read_only or call_maps.why_read_only
    return view


def _identify(whole: Any, farm: FarmFolder) -> MappedFile | None:
    if whole.mode not in ("r+", "w+") or whole.filename is None:
        return None
    path = os.path.realpath(whole.filename)
    if not mappings.is_mapped_from(_address(whole), path):
        return None
    is_on_share = not files.is_local_disk(path)
    return MappedFile(
        farm.place(path), process_id.this_process(), os.stat(path).st_ino, is_on_share
    )


def _map_on_another_machine(file: MappedFile, start: int, size: int) -> Any:
    import numpy

    assert call_maps.farm is not None
    path = call_maps.farm.find(file.path)
    # A path on the opener's own disk may name an unrelated file here.
    if not (os.path.exists(path) if file.is_on_share else _is_file(path, file)):
        raise FileNotFoundError(
            f"This machine cannot reach {file.path.absolute} of {file.opener.host}, the file of a "
            "writable numpy.memmap. Keep it on the share, or open it with mode='r' to send a copy."
        )
    with open(path, "rb") as opened:
        files.drop_cached_pages(opened.fileno(), start, size)
        return numpy.memmap(opened, "u1", "r", start, size)


def _attributes(found: dict[str, Any]) -> dict[str, Any]:
    """Drop the open map from the attributes that a masked array has copied from its data."""
    return {
        name: _attributes(value) if type(value) is dict else value
        for name, value in found.items()
        if not isinstance(value, mmap.mmap)
    }


def _is_file(path: str, file: MappedFile) -> bool:
    try:
        return os.stat(path).st_ino == file.inode
    except FileNotFoundError:
        return False


def _address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])
