"""Write 100 scripts, each of which follows one orbit of the attractor."""

import argparse
import shutil
import sys
from pathlib import Path

SCRIPTS = 100
SCRIPT = """\
from _orbit import save_counts

save_counts(__file__, seed={seed})
"""


def write_scripts(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(Path(__file__).with_name("_orbit.py"), folder / "_orbit.py")
    for seed in range(1, SCRIPTS + 1):
        (folder / f"orbit{seed:03}.py").write_text(SCRIPT.format(seed=seed))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    try:
        write_scripts(folder)
    except OSError as error:
        sys.exit(f"Cannot write the scripts: {error}. Name another folder.")
    print(f"Wrote {SCRIPTS} scripts. Next: fsdispatch run {folder}")


if __name__ == "__main__":
    main()
