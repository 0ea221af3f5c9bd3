"""However a project is edited, typing its command again ends with the outputs of a fresh run.

To try more seeds, set RESUMING_SEEDS to their number.
"""

import os
import random
import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports reads")

ROUNDS = 7
SCRIPT = """\
import os, sys
import helper
name = sys.argv[1]
parts = [open("common/" + each).read() for each in sorted(os.listdir("common"))]
text = " ".join([{version!r}, helper.K, os.environ["MODE"], open("in/" + name).read(), *parts])
with open(name + ".part", "w") as file:
    file.write(text)
os.replace(name + ".part", "out/" + name)
with open("all.log", "a") as log:
    print(name, file=log)
print(text)
"""


class Project:
    def __init__(self, site, seed):
        self.site, self.random = site, random.Random(seed)
        self.edits = 0
        self.names = list("abcde")
        self.listed = self.names[:3]
        self.env = {"MODE": "first", "PYTHONDONTWRITEBYTECODE": None}
        (site.path / "out").mkdir()
        for name in self.names:
            self.save(f"in/{name}", name)
        for edit in (self.edit_helper, self.edit_script, self.add_common_file, self.edit_list):
            edit()

    def new_text(self):
        """Each text has a new length, since Python trusts a compiled module by size and second."""
        self.edits += 1
        return "v" * self.edits

    def save(self, name, text):
        if self.random.random() < 0.5:
            self.site.write(name, text)
        else:
            self.site.write(f"{name}~", text).replace(self.site.path / name)

    def edit_helper(self):
        self.save("helper.py", f"K = {self.new_text()!r}")

    def edit_script(self):
        self.save("sim.py", SCRIPT.format(version=self.new_text()))

    def edit_data(self):
        self.save(f"in/{self.random.choice(self.names)}", self.new_text())

    def add_common_file(self):
        self.save(f"common/{self.new_text()}.txt", self.new_text())

    def edit_variable(self):
        self.env["MODE"] = self.random.choice(["first", "second", "third"])

    def edit_list(self):
        self.listed = self.random.sample(self.names, self.random.randint(3, 5))
        self.save("list", "\n".join(self.listed))

    def delete_product(self):
        (self.site.path / "out" / self.random.choice(self.names)).unlink(missing_ok=True)

    def edit_notes(self):
        self.save("notes.md", self.new_text())

    def add_script(self):
        self.save(f"{self.new_text()}.py", "print()")

    def edit_at_random(self):
        """Return whether all the edits were harmless."""
        harmless = [self.edit_notes, self.add_script]
        common = [self.edit_helper, self.edit_script, self.add_common_file, self.edit_variable]
        own = [self.edit_data, self.edit_list, self.delete_product]
        edits = self.random.sample([*harmless * 2, *common, *own * 2], self.random.randint(1, 2))
        for edit in edits:
            edit()
        return all(edit in harmless for edit in edits)

    def outputs(self, folder):
        return [(folder / "out" / name).read_text() for name in self.listed]

    def fresh_outputs(self):
        copy = self.site.scratch / "fresh"
        shutil.rmtree(copy, ignore_errors=True)
        made = shutil.ignore_patterns("flags", "*.results", "__pycache__", "out")
        shutil.copytree(self.site.path, copy, ignore=made)
        (copy / "out").mkdir()
        for name in self.listed:
            argv, env = [sys.executable, "-S", "sim.py", name], {"MODE": self.env["MODE"]}
            subprocess.run(argv, cwd=copy, env=env, check=True, capture_output=True)
        return self.outputs(copy)


@pytest.mark.parametrize("seed", range(int(os.environ.get("RESUMING_SEEDS", "2"))))
def test_typing_again_gives_the_outputs_of_a_fresh_run(site, seed):
    project, slots = Project(site, seed), (1, 3)[seed % 2]
    command = "run", "list", f"-j{slots}", "--command", "python -S sim.py {}"
    site.run(*command, env=project.env)
    for _ in range(ROUNDS):
        is_harmless = project.edit_at_random()
        process = site.run(*command, env=project.env)
        assert process.out.splitlines() == project.outputs(site.path) == project.fresh_outputs()
        assert not is_harmless or " 0 to run" in process.err
