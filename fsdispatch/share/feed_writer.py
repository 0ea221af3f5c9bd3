"""A client's end of its feed."""

from fsdispatch.core.messages import Alive, Goodbye, Request
from fsdispatch.core.state import State
from fsdispatch.share import feeds
from fsdispatch.share.farm import FarmFolder
from fsdispatch.system.host import Host


class FeedWriter:
    def __init__(self, farm: FarmFolder, host: Host) -> None:
        self.name = host.new_token()
        self.serial = 0  # Of the last request added.
        self.is_closed = False
        self._farm = farm
        self._host = host
        self._log = feeds.create_feed(farm, self.name)
        self._log.add_frame(feeds.encode_request(Alive(host.process)))
        self._announced = -1
        self._closings = 0
        self._next_beat = host.now() + feeds.BEAT_SECONDS

    @property
    def is_flushed(self) -> bool:
        return self._log.flushed == self._log.size and self._announced == self._closings

    def add(self, request: Request) -> int:
        """Add a request, and return the serial number that the ledger will answer it under."""
        self._log.add_frame(feeds.encode_request(request))
        self.is_closed = self.is_closed or isinstance(request, Goodbye)
        self.serial += not isinstance(request, Goodbye)
        return self.serial

    def flush(self) -> None:
        """Write the requests so that they survive any crash. After an OSError, call it again."""
        self._log.flush()
        if self._announced != self._closings:
            feeds.announce(self._farm, self.name, self._closings)
            self._announced = self._closings

    def keep_alive(self, state: State) -> None:
        """Beat, and announce the feed again if the master gave it up while this client was away."""
        now, known = self._host.now(), state.feeds.get(self.name)
        if known and known.closed and known.closed.abandoned:
            self._closings = known.closings
        if now >= self._next_beat and self.is_flushed and not self.is_closed:
            self._next_beat = now + feeds.BEAT_SECONDS
            self._log.add_frame(feeds.encode_request(Alive()))

    def is_answered(self, state: State, serial: int) -> bool:
        return self.name in state.feeds and state.feeds[self.name].serial >= serial

    def close(self) -> None:
        self._log.close()
