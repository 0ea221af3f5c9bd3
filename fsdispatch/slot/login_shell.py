"""Runs a `--setup` in a login shell, once for all of a slave's slots, and keeps its variables."""

import os
import re
import shlex
import time
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fsdispatch.commands.environment import Environment
from fsdispatch.commands.programs import verify_programs
from fsdispatch.commands.stamps import content_stamp
from fsdispatch.commands.words import Words, words_of_line
from fsdispatch.core.spec import SetupLine
from fsdispatch.slot.chunk_run import ChunkRun, describe_exit, last_line
from fsdispatch.slot.spawn import CannotStart, start_program
from fsdispatch.system import shells

FAILURE_KEPT_SECONDS = 30.0  # After that a setup is tried again, since the fault may be mended.
_POLL_SECONDS = 0.01
_OF_THE_SHELL = ("_", "SHLVL", "PWD", "OLDPWD")
_SOURCED = re.compile(r"(?:^|[;&|])\s*(?:source|\.)\s+([^\s;&|]+)", re.MULTILINE)
# A login profile may change the folder, and some replace the PATH that the slave was given.
_SCRIPT = """\
case $PATH in *{path}*) ;; *) PATH={path}:$PATH ;; esac
{exports}
cd {folder} || exit
eval {line} || exit
/usr/bin/env -0 >| {output}
"""


class Prepared:
    """What a setup has left behind for the tasks."""

    def __init__(
        self, setup: SetupLine, run: ChunkRun, scratch: str, spared: Collection[int]
    ) -> None:
        """Run the setup, or wait for the slot that does. Raises CannotStart and Interrupted.

        The job's folder must be the current one.
        """
        if not shells.HAS_POSIX_SHELL:
            raise CannotStart("--setup needs a Unix shell. Pass variables with --env instead")
        self.line, self._digests = setup.line, setup.digests
        self._folder = run.setup.cwd
        self._before = Environment(run.setup.spec.env)
        self.variables = self._obtain(run, scratch, spared)
        self._after = Environment(self.variables)
        sourced = words_of_line(" ".join([":", *_SOURCED.findall(self.line)]), self.variables)
        self._sourced = sourced.plain[1:]

    def amend(self, words: Words, folder: str) -> None:
        """Fit the words of a task in `folder` for its record.

        A record is judged where the setup has not run. So it leaves out the variables that the
        setup changed, and has the programs that the setup chose as files.
        """
        before, after = self._before, self._after
        words.variables[:] = (
            name
            for name in words.variables
            if before.variables.get(name) == self.variables.get(name)
        )
        programs = [word for word in words.plain if after.has_program(word)]
        words.plain += (
            path
            for word in programs
            if (path := after.own_program(word)) and path != before.own_program(word)
        )
        back = os.path.relpath(self._folder, folder)
        words.plain += (os.path.normpath(os.path.join(back, path)) for path in self._sourced)

    def _obtain(self, run: ChunkRun, scratch: str, spared: Collection[int]) -> dict[str, str]:
        name = content_stamp(ascii((run.setup.token, run.setup.edition, self.line)).encode())
        place = Path(scratch).parent / f"setup-{name}"
        place.mkdir(exist_ok=True)
        made, failure, lock = place / "variables", place / "failure", FileLock(place / "lock")
        with ExitStack() as stack:
            while not lock.is_locked:
                try:
                    stack.enter_context(lock.acquire(blocking=False))
                except Timeout:
                    run.wait((), _POLL_SECONDS)
            with suppress(FileNotFoundError):
                if time.time() - failure.stat().st_mtime < FAILURE_KEPT_SECONDS:
                    raise CannotStart(failure.read_text("utf-8"))
            if not made.exists():
                verify_programs(self._digests)
                if why := self._execute(run, place, spared):
                    reason = f"its setup failed ({why}). Correct --setup, or this machine"
                    failure.write_text(reason, "utf-8")
                    raise CannotStart(reason)
                (place / "output").replace(made)
        pairs = (os.fsdecode(each).partition("=") for each in made.read_bytes().split(b"\0"))
        return {name: value for name, _, value in pairs if name and name not in _OF_THE_SHELL}

    def _execute(self, run: ChunkRun, place: Path, spared: Collection[int]) -> str:
        """Run the shell, and return why it failed, if it did."""
        variables, script, output = self._before.variables, place / "script", place / "output"
        text = _SCRIPT.format(
            path=shlex.quote(variables.get("PATH", os.defpath)),
            exports=_exports(run.setup.spec.env),
            folder=shlex.quote(self._folder),
            line=shlex.quote(self.line),
            output=shlex.quote(str(output)),
        )
        script.write_bytes(os.fsencode(text))
        output.unlink(missing_ok=True)
        shell = shells.shell_arguments("")[0]
        argv = [shell, "-l", "-c", f". {shlex.quote(str(script))}"]
        with open(place / "printed", "w+b") as printed:
            child = start_program(
                shell, argv, variables, (None, printed.fileno(), printed.fileno())
            )
            try:
                while (exit_code := child.poll()) is None:
                    run.wait((), _POLL_SECONDS)
            finally:
                child.kill(spared)
            printed.seek(max(0, printed.seek(0, os.SEEK_END) - 1000))
            last = re.sub(rf"^{re.escape(str(script))}: line \d+: ", "", last_line(printed.read()))
        if exit_code:
            return describe_exit(exit_code, last)
        return "" if output.exists() else "it ended the shell, as exit and exec do"


def _exports(env: Mapping[str, str]) -> str:
    """Return lines that set the variables of `--env` again, in case a profile has changed them."""
    names = (name for name in env if name.isascii() and name.isidentifier())
    return "\n".join(f"export {name}={shlex.quote(env[name])}" for name in names)
