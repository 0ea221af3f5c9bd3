import subprocess
import sys
from codecs import BOM_UTF8

import pytest

from fsdispatch.commands.scripts import cleaned, cleaned_invocation, is_script, script_command
from fsdispatch.errors import FarmError
from fsdispatch.system import shells


def test_what_counts_as_a_script():
    assert is_script("model.R", b"x <- ")
    assert is_script("job", BOM_UTF8 + b"#!")
    assert not is_script("data.csv", b"# a,b")


@pytest.mark.parametrize(
    ("name", "content", "interpreter", "command"),
    [
        ("a.py", b"#!/bin/sh\n", "'my octave' -q", ["my octave", "-q"]),
        ("a.py", BOM_UTF8 + b"#! /bin/sh -e\r\n", None, ["/bin/sh", "-e"]),
        ("a", b"#!/usr/bin/env absent\n", None, ["absent"]),
        ("a", b"#!/usr/bin/env -S awk -v 'a=b c' -f\n", None, ["awk", "-v", "a=b c", "-f"]),
        ("a", b"#!/usr/bin/env -S A=1 sh\n", None, ["/usr/bin/env", "-S", "A=1", "sh"]),
        ("a.PY", b"print()", None, [sys.executable]),
        ("a.R", b"#!\n", None, ["Rscript"]),
    ],
)
def test_script_command(name, content, interpreter, command):
    assert script_command(name, content, interpreter) == command


def test_python_on_the_path_wins_over_ours(monkeypatch):
    content = b"#!/usr/bin/env python3\n"
    monkeypatch.setattr(shells, "on_path", lambda program: program)
    assert script_command("a", content, None) == ["python3"]
    monkeypatch.setattr(shells, "on_path", lambda program: None)
    assert script_command("a", content, None) == [sys.executable]


def test_windows_drops_the_unix_folder(monkeypatch):
    monkeypatch.setattr(shells, "HAS_POSIX_SHELL", False)
    assert script_command("a", b"#!/usr/bin/perl -w\n", None) == ["perl", "-w"]


@pytest.mark.parametrize("interpreter", [None, "", "'octave"])
def test_no_usable_interpreter(interpreter):
    with pytest.raises(FarmError, match="--interpreter"):
        script_command("a.xyz", b"text", interpreter)


def test_only_scripts_that_need_it_are_cleaned():
    assert cleaned("a.sh", b"echo\n", ["sh"]) is None
    assert cleaned("a.py", BOM_UTF8 + b"print()\r\n", [sys.executable]) is None
    assert cleaned("a.sh", b"exit\n\0\r\n", ["sh"]) is None
    assert cleaned("a.csv", b"a\r\n", ["md5sum"]) is None
    assert cleaned("a.bat", BOM_UTF8 + b"dir\r\n", ["cmd.exe"]) == b"dir\r\n"
    assert cleaned("a.R", BOM_UTF8 + b"1\r\n", ["Rscript"]) == b"1\n"


@pytest.mark.parametrize(
    "text",
    [
        '#!/bin/sh -\necho "$0" $#\nexit 3\n',
        '#!/bin/bash -e\n[[ "${BASH_SOURCE[0]}" == "$0" ]] && echo "$BASH_SOURCE" $#\nexit 3\n',
    ],
)
def test_a_cleaned_shell_script_keeps_its_name(tmp_path, text):
    content = BOM_UTF8 + text.replace("\n", "\r\n").encode()
    command = script_command("a", content, None)
    copy = tmp_path / "it's a copy"
    copy.write_bytes(cleaned("a", content, command))
    argv = cleaned_invocation(command, "/tasks/a b", str(copy))
    done = subprocess.run(argv, capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("/tasks/a b 0\n", 3)
    copy.unlink()
    assert subprocess.run(argv, capture_output=True).returncode != 0
