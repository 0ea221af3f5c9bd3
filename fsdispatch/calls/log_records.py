"""A call's `logging` records travel as lines of its standard error, and the client logs them."""

import json
import logging
import sys
from contextlib import suppress
from functools import wraps
from typing import Any

MARK = "fsdispatch log: "
# The client works these out again, or has no use for them.
_LEFT_OUT = ("args", "exc_info", "message", "relativeCreated", "thread", "processName")


def log_levels() -> dict[str, int]:
    """Return the levels that this process has set, by logger. The root's name is empty."""
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    return {
        name: it.level
        for name, it in loggers.items()
        if isinstance(it, logging.Logger) and it.level
    }


def send_records(levels: dict[str, int]) -> None:
    """Send the records that no handler of this worker takes, at the client's levels."""
    sender = logging.lastResort = _Sender()
    configure = logging.basicConfig

    @wraps(configure)
    def configure_or_send(**options: Any) -> None:
        """`logging.info` and its like call this with no options, to get a handler."""
        if options:
            logging.root.removeHandler(sender)
            configure(**options)
        elif not logging.root.handlers:
            logging.root.addHandler(sender)

    logging.basicConfig = configure_or_send
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)


class _Sender(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # It fills in the text of the exception.
            fields = {"levelname": "", "name": "", **vars(record), "msg": record.getMessage()}
            kept = {n: it for n, it in fields.items() if n not in _LEFT_OUT and it is not None}
            sys.stderr.write(f"{MARK}{json.dumps(kept, default=str)}\n")
        except Exception:
            self.handleError(record)


def log_line(line: str) -> bool:
    """Log the record that follows a `MARK`. Return False if the text is no record."""
    try:
        record = logging.makeLogRecord(json.loads(line))
        logger = logging.getLogger(record.name)
        is_wanted = logger.isEnabledFor(record.levelno)
    except (ValueError, TypeError):
        return False
    if is_wanted:
        with suppress(Exception):  # A filter that fails must not stop the client.
            logger.handle(record)
    return True
