"""Decides which files are scripts, and which interpreter runs each."""

import os
import re
import shlex
import sys
from codecs import BOM_UTF8
from collections.abc import Mapping

from fsdispatch.errors import FarmError
from fsdispatch.system import shells
from fsdispatch.system.windows_commands import CMD_BATCH

POSIX_SHELLS = frozenset({"sh", "bash", "dash", "ash", "ksh", "mksh", "zsh"})

_INTERPRETERS = {
    ".py": [],  # See `default_python`.
    ".sh": ["bash"],
    ".bash": ["bash"],
    ".zsh": ["zsh"],
    ".r": ["Rscript"],
    ".jl": ["julia"],
    ".pl": ["perl"],
    ".rb": ["ruby"],
    ".js": ["node"],
    ".lua": ["lua"],
    ".php": ["php"],
    ".tcl": ["tclsh"],
    ".bat": list(CMD_BATCH),
    ".cmd": list(CMD_BATCH),
    ".ps1": [shells.POWERSHELL, "-NoProfile", "-NonInteractive", "-File"],
}
SCRIPT_EXTENSIONS = tuple(_INTERPRETERS)

_READS_WINDOWS_TEXT = ("python", "pypy", "uv", "perl", "ruby", "node", "julia", "pwsh", "powersh")
_OWN_BASH_SOURCE = rb"\$BASH_SOURCE\b|\$\{BASH_SOURCE(?:\[0\])?(?=[}%#:])"


def is_script(name: str, head: bytes) -> bool:
    return name.lower().endswith(SCRIPT_EXTENSIONS) or head.startswith((b"#!", BOM_UTF8 + b"#!"))


def is_shell_script(name: str, head: bytes) -> bool:
    first_line = head.removeprefix(BOM_UTF8).partition(b"\n")[0]
    if first_line.startswith(b"#!"):
        return not POSIX_SHELLS.isdisjoint(map(program_name, os.fsdecode(first_line).split()))
    return name.lower().endswith((".sh", ".bash", ".zsh", ".bat", ".cmd"))


def default_python(env: Mapping[str, str]) -> str:
    """Return the Python of the active venv or conda environment, or else the one that runs us."""
    prefixes = filter(None, map(env.get, ("VIRTUAL_ENV", "CONDA_PREFIX")))
    paths = (
        os.path.abspath(os.path.join(prefix, path))
        for prefix in prefixes
        for path in shells.PYTHON_PATHS
    )
    active = {os.path.dirname(path): path for path in paths if os.path.exists(path)}
    # Where both are active, the one that was activated last comes first on PATH.
    folders = (*map(os.path.normpath, os.get_exec_path(env)), *active)
    return next((active[folder] for folder in folders if folder in active), sys.executable)


def script_command(
    name: str, content: bytes, interpreter: str | None, python: str = ""
) -> list[str]:
    """Return the arguments that go before the script's path."""
    if interpreter is not None:
        words = _split(interpreter, "--interpreter")
        if not words:
            raise FarmError("--interpreter is empty. Name a program, as in --interpreter octave.")
        return words
    python = python or default_python(os.environ)
    if words := _shebang_command(name, content, python):
        return words
    extension = "." + name.rpartition(".")[2].lower()
    if extension not in _INTERPRETERS:
        raise FarmError(
            f"{name} names no interpreter and has no known extension. "
            "Give it a first line such as #!/bin/sh, or use --interpreter."
        )
    if extension == ".sh" and not shells.on_path("bash"):
        return ["sh"]
    return list(_INTERPRETERS[extension]) or [python]


def cleaned(name: str, content: bytes, command: list[str]) -> bytes | None:
    """Return the content without any BOM or CRLF that trips the interpreter, or else None."""
    if not (content.startswith(BOM_UTF8) or b"\r\n" in content):
        return None
    program = program_name(command[0])
    # Data given to an --interpreter, and an archive appended to a script, must keep every byte.
    is_code = program in POSIX_SHELLS or is_script(name, content)
    if not is_code or b"\0" in content or program.startswith(_READS_WINDOWS_TEXT):
        return None
    text = content.removeprefix(BOM_UTF8)
    if program != "cmd":
        text = text.replace(b"\r\n", b"\n")
    if program in POSIX_SHELLS:
        # Only $0 can be made to name the original, and scripts compare the two to start `main`.
        text = re.sub(_OWN_BASH_SOURCE, lambda use: b"${0" if b"{" in use[0] else b"${0}", text)
    return None if text == content else text


def cleaned_invocation(command: list[str], original_path: str, copy_path: str) -> list[str]:
    """Return the arguments that run a cleaned copy. In a shell, `$0` still names the original."""
    if program_name(command[0]) not in POSIX_SHELLS:
        return [*command, copy_path]
    # With `.` in place of eval, a script that checks whether it is being sourced would do nothing.
    loader = f'_fsdispatch=$(cat {shlex.quote(copy_path)}) || exit; eval "$_fsdispatch"'
    return [*(word for word in command if word not in ("-", "--")), "-c", loader, original_path]


def _shebang_command(name: str, content: bytes, python: str) -> list[str]:
    head = content[:4096].removeprefix(BOM_UTF8)
    if not head.startswith(b"#!"):
        return []
    line = os.fsdecode(head.splitlines()[0][2:])
    words = line.split()
    if words and program_name(words[0]) == "env":
        words = _without_env(_split(line, f"The #! line of {name}"))
    return words and [shells.local_interpreter(words[0], python), *words[1:]]


def _without_env(words: list[str]) -> list[str]:
    rest = words[1:]
    if rest and rest[0].startswith("-S"):
        rest = [word for word in (rest[0][2:], *rest[1:]) if word]
    sets_variables = rest and (rest[0].startswith("-") or "=" in rest[0])
    return words if sets_variables else rest


def _split(text: str, source: str) -> list[str]:
    try:
        return shells.split_words(text)
    except ValueError:
        raise FarmError(f"{source} has a quote that is never closed: {text}. Close it.") from None


def program_name(path: str) -> str:
    return os.path.basename(path).lower().removesuffix(".exe")
