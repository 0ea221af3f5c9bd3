"""The command line. Each command imports what it needs only when it runs, to start quickly."""

import gc
import os
import sys
from typing import NoReturn

from fsdispatch.errors import FarmError
from fsdispatch.system.limits import economize_on_threads, limit_behind
from fsdispatch.system.user_locale import restore_locale

SOME_FAILED, BAD_USAGE, INTERRUPTED, PIPE_CLOSED = 1, 2, 130, 141


def main() -> NoReturn:
    restore_locale()
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # It was closed, as by `>&-`.
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
        getattr(sys, name).reconfigure(errors="backslashreplace")
    gc.set_threshold(50_000)  # Imports and tickets make many objects, and next to no cycles.
    try:
        economize_on_threads()
        status = _run()
    except Exception as error:
        if not (limit := limit_behind(error)):
            raise
        print(f"fsdispatch: Cannot go on: {limit}.", file=sys.stderr)
        status = BAD_USAGE
    gc.freeze()  # This spares a last collection.
    sys.exit(status)


def _run() -> int:
    import click

    from fsdispatch.cli.commands import cli

    try:
        status = cli.main(prog_name="fsdispatch", standalone_mode=False) or 0
        return _flush() or int(status)
    except click.ClickException as error:
        error.show()
        return BAD_USAGE
    except (click.Abort, KeyboardInterrupt):
        return INTERRUPTED
    except SystemExit as stop:  # Only click and rich exit with 1, when a pipe has closed.
        if stop.code == SOME_FAILED:
            return PIPE_CLOSED
        raise
    except (FarmError, OSError) as error:
        from fsdispatch.views.text import say_error

        say_error(error)
        return BAD_USAGE


def _flush() -> int:
    try:
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more.
        if isinstance(error, BrokenPipeError):
            return PIPE_CLOSED
        print(f"fsdispatch: Cannot write the output: {error.strerror}.", file=sys.stderr)
        return BAD_USAGE
    return 0
