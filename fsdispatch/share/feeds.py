"""Feeds: each client's requests, in one append-only file that also stores its jobs' inputs.

An empty file in `inbox/` announces a feed for as long as it is open, so that the master lists a
small folder however many submissions the farm has seen.
"""

import re
from contextlib import suppress

from fsdispatch.core.messages import Alive, AnyRequest, Batch, Request
from fsdispatch.core.spec import Location
from fsdispatch.share import codec
from fsdispatch.share.append_file import READ_BYTES, AppendFile, read_frames
from fsdispatch.share.farm import TOKEN, FarmFolder
from fsdispatch.system.process_id import ProcessId

BEAT_SECONDS = 1.0
_ANNOUNCEMENT = re.compile(rf"({TOKEN.pattern})\.\d+")
_FEED = re.compile(rf"({TOKEN.pattern})\.feed")


def feed_file(feed: str) -> str:
    return f"feeds/{feed}.feed"


def create_feed(farm: FarmFolder, feed: str) -> AppendFile:
    farm.restore_folders()
    log = AppendFile(farm, feed_file(feed), farm.open(feed_file(feed), "new", durable=True))
    farm.disk.sync_folder(farm.path("feeds"))
    return log


def encode_request(request: Request) -> bytes:
    return (
        codec.encode_binary(request) if isinstance(request, Batch) else codec.encode_text(request)
    )


def announce(farm: FarmFolder, feed: str, times_before: int) -> None:
    """Put a feed into the inbox. No sync is needed, since a new master also lists `feeds/`."""
    name = f"inbox/{feed}.{times_before}"
    farm.open(name, "keep").close()
    farm.changed(name)


def announcements(farm: FarmFolder) -> dict[str, str]:
    """Return the feed that each file in the inbox announces."""
    found = map(_ANNOUNCEMENT.fullmatch, sorted(farm.list("inbox")))
    return {match[0]: match[1] for match in found if match}


def withdraw(farm: FarmFolder, announcement: str) -> None:
    with suppress(OSError):
        farm.disk.remove(farm.path(f"inbox/{announcement}"))


def stored_feeds(farm: FarmFolder) -> list[str]:
    return sorted(match[1] for match in map(_FEED.fullmatch, farm.list("feeds")) if match)


def stored_bytes(farm: FarmFolder, feed: str) -> int:
    return farm.disk.size(farm.path(feed_file(feed)))


def has_grown(farm: FarmFolder, feed: str, size: int) -> bool:
    """Say whether a feed has more than `size` bytes. Only a read is sure to reach the server."""
    return bool(farm.disk.read(farm.path(feed_file(feed)), size, 1))


def read_author(farm: FarmFolder, feed: str) -> ProcessId | None:
    first = read_requests(farm, feed, 0, size=1024)[:1]
    return first[0][1].process if first and isinstance(first[0][1], Alive) else None


def read_requests(
    farm: FarmFolder, feed: str, offset: int, size: int = READ_BYTES
) -> list[tuple[Location, AnyRequest]]:
    name = feed_file(feed)
    requests = []
    with suppress(ValueError):  # Treated like any other frame that is not sound.
        for entry in read_frames(farm, name, offset, size):
            at = Location(name, entry.offset, entry.end - entry.offset)
            requests.append((at, codec.decode(entry.content, AnyRequest)))
    return requests
