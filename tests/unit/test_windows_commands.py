"""What is decided about a Windows command before any process starts."""

import os

import pytest

from fsdispatch.commands import template
from fsdispatch.errors import FarmError
from fsdispatch.system.windows_commands import CMD_LINE, launch_for


def test_cmd_gets_a_network_folder_by_its_drive_letter(monkeypatch):
    drives = {"S:\\": "\\\\Server\\lab\\"}

    def folder_for(cwd):
        with monkeypatch.context() as patch:
            patch.setenv("SYSTEMROOT", "C:\\Windows")
            patch.setattr(os.path, "realpath", lambda root: drives.get(root, root))
            patch.setattr(os, "getcwd", lambda: cwd)
            return launch_for("cmd.exe", [*CMD_LINE, "dir"]).folder

    assert folder_for("\\\\server\\lab\\Ann\\tasks") == "S:\\Ann\\tasks"
    assert folder_for("\\\\server\\lab") == "S:\\"
    with pytest.raises(OSError, match="drive letter"):
        folder_for("\\\\server\\lab2\\tasks")


@pytest.mark.parametrize(
    "text", ["cmd /c echo {}", "nice CMD.exe /c a {}", "powershell a {}", 'bash -ec "echo {}"']
)
def test_no_value_reaches_a_shell_as_code(monkeypatch, text):
    monkeypatch.setattr(template, "HAS_POSIX_SHELL", False)
    with pytest.raises(FarmError, match="keep a value literal"):
        template.Template(text)


@pytest.mark.parametrize("program", ["powershell -File a.ps1", "bash a.sh"])
def test_a_shell_may_pass_a_value_to_its_script(monkeypatch, program):
    monkeypatch.setattr(template, "HAS_POSIX_SHELL", False)
    assert template.Template(program + " {}").fill(["a & b"], 1).argv == [*program.split(), "a & b"]
