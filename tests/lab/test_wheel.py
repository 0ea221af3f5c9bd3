"""The wheel, installed far from the checkout, runs the attractor example to its picture."""

import shutil
import subprocess
import sys

import pytest
from harness import PROJECT
from test_attractor_picture import assert_quarter_turn_symmetry


@pytest.mark.lab
@pytest.mark.timeout(600)
def test_the_installed_wheel_draws_the_attractor(tmp_path):
    def run(*argv):
        return subprocess.run(argv, cwd=tmp_path, check=True, capture_output=True, text=True)

    python, fsdispatch = tmp_path / "env/bin/python", tmp_path / "env/bin/fsdispatch"
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", ".", PROJECT)
    run(sys.executable, "-m", "venv", "env")
    run(python, "-m", "pip", "install", *tmp_path.glob("*.whl"))
    shutil.copytree(PROJECT / "examples/attractor", tmp_path / "attractor")

    run(python, "attractor/generate.py", "tasks")
    assert "100 of 100 done" in run(fsdispatch, "run", "tasks", "--flags", "flags").stderr
    run(python, "attractor/combine.py", "tasks", "picture.png")
    assert_quarter_turn_symmetry(tmp_path / "picture.png")
    run(fsdispatch, "report", "--flags", "flags")
    assert "<style>" in (tmp_path / "report.html").read_text()
