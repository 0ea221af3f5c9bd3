"""The tutorial's commands print what it shows, with three shells in place of three machines."""

import os
from contextlib import closing

from harness import AT_GATE, PROJECT, wait_until
from transcripts import VARYING, Shell, steady_lines, steps

# Which machine gets which slow script is a matter of chance. So is when the counts are repeated.
BY_CHANCE = {
    r"done 1\.[567] slow": "done TASK slow",
    r"slow[567]\.sh (?=\()": "slow.sh ",
    r"(?m)^\d of \d done(, \d (running|waiting|failed))*\n": "",
}


def lines(text):
    return sorted(steady_lines(text, VARYING | BY_CHANCE))


def test_the_tutorial_shows_what_its_commands_print(site):
    # The tutorial's `sleep 60` leaves a reader time to type. Here it lasts until the gate opens.
    sleep = site.write("bin/sleep", f"#!/bin/sh\nPATH=/bin:/usr/bin\n{AT_GATE}\n")
    sleep.chmod(0o755)
    shells = {host: Shell(site) for host in ("ada", "birch", "cedar")}
    for shell in shells.values():
        shell.run(f"PATH={sleep.parent}{os.pathsep}$PATH")
    killed = False

    def shows(step):
        printed = shells[step.host].run(step.command)
        return lines(printed.out) == lines(step.shown)

    with closing(shells["ada"]):
        try:
            for step in steps(PROJECT / "docs/tutorial.md"):
                shell = shells[step.host]
                if step.command == "fsdispatch status":
                    wait_until(lambda step=step: shows(step), "every machine to take a script")
                    continue
                shell.type(step.command)
                if killed and step.command.startswith("fsdispatch run"):
                    wait_until(shell.messages_so_far, "the job to be resumed")
                    site.open_gate()
                printed = shell.finish()
                assert lines(printed.out + printed.err) == lines(step.shown), step.command
                killed = killed or step.command.startswith("kill ")
            assert killed
        except BaseException:  # Slaves in the background would outlive the test.
            site.open_gate()
            shells["ada"].run("fsdispatch quit")
            raise
