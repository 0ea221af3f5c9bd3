"""Sets up a private environment in .venv, with nothing but Python, and uses it.

python3 bootstrap.py example    run the attractor example, and draw attractor.png
python3 bootstrap.py test       run the tests; further arguments go to pytest
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

PROJECT = Path(__file__).resolve().parent
PROGRAMS = PROJECT / ".venv" / ("Scripts" if os.name == "nt" else "bin")
PYTHON = PROGRAMS / "python"


def run(*argv: object) -> None:
    if status := subprocess.call([str(word) for word in argv], cwd=PROJECT):
        sys.exit(status)


def install(target: str) -> None:
    if not any(PROGRAMS.glob("pip*")):
        venv.create(PROGRAMS.parent, with_pip=True)
    run(PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "-e", target)
    run(PYTHON, "-m", "compileall", "-q", "fsdispatch")  # As pip does for all other packages.


def example() -> None:
    install(".")
    run(PYTHON, "examples/attractor/generate.py", "tasks")
    run(PROGRAMS / "fsdispatch", "run", "tasks", "--flags", "flags")
    run(PYTHON, "examples/attractor/combine.py", "tasks", "attractor.png")


def test(arguments: list[str]) -> None:
    install(".[test]")
    run(PYTHON, "-m", "pytest", "-n", "4", *arguments)


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("fsdispatch needs Python 3.11 or newer. Run this with such a Python.")
    if sys.argv[1:] == ["example"]:
        example()
    elif sys.argv[1:2] == ["test"]:
        test(sys.argv[2:])
    else:
        sys.exit(__doc__)
