"""A farm with a key believes nothing that was altered, unsigned or signed for another farm."""

import os
import shutil
from pathlib import Path

import pytest
from harness import PATIENCE_SECONDS, mark, wait_until

from fsdispatch.core.messages import Ticket
from fsdispatch.share import slaves
from fsdispatch.share.farm import FarmFolder, Manifest
from fsdispatch.share.locate import open_or_create


def make_key(path, text="k" * 32, mode=0o600):
    path.write_text(text)
    path.chmod(mode)
    return str(path)


@pytest.fixture
def key(site):
    return make_key(site.scratch / "key")


@pytest.fixture
def env(key):
    return {"FSDISPATCH_KEY_FILE": key}


@pytest.fixture
def farm(site, key):
    return open_or_create(str(site.flags), key)


@pytest.fixture
def other(site, key):
    return open_or_create(str(site.path / "other"), key)


def forge(paths, old, new, signer=None):
    """Change the frames that hold `old`. With a `signer`, give them its valid checks."""
    changed = 0
    for path in paths:
        content = path.read_bytes()
        changed += content.count(old)
        content = content.replace(old, new)
        if signer:
            name = str(path).partition("/flags/")[2]
            checksum, offset = signer.checksum, 0
            while size := checksum.frame_size(content[offset : offset + checksum.header_size]):
                payload = content[offset + checksum.header_size : offset + size - 1]
                if new in payload:
                    frame = checksum.frame(name, offset, payload)
                    content = content[:offset] + frame + content[offset + size :]
                offset += size
        path.write_bytes(content)
    assert changed


def test_a_missing_wrong_or_weak_key_gets_a_remedy(site, farm):
    for key, message in {
        None: "has a key. Name its file with --key-file",
        make_key(site.scratch / "wrong", "w" * 32): "was not created with the key in",
        make_key(site.scratch / "short", "k"): "shorter than 16 bytes",
        make_key(site.scratch / "open", mode=0o644): "chmod 600",
        str(site.scratch / "absent"): "Cannot read the key",
    }.items():
        assert message in site.run("slave", env={"FSDISPATCH_KEY_FILE": key}, status=2).err


def test_a_farm_cannot_be_stripped_of_its_key(site, farm, env):
    site.write("flags/farm.json", f'{{"format":1,"id":"{farm.manifest.id}"}}')
    assert "was not created with the key" in site.run("slave", env=env, status=2).err


def test_only_a_farm_with_a_key_may_be_open_to_all(site, farm, env):
    plain = open_or_create(str(site.path / "plain"))
    for root in (farm.root, plain.root):
        for path in (Path(root), *Path(root).glob("*/")):
            path.chmod(0o777)
    assert site.run("run", ":::", "echo fine", "-j", "1", env=env).out == "fine\n"
    for words in (["slave"], ["run", ":::", mark("ran")]):
        assert "Anyone can write" in site.run(*words, "--flags", "plain", status=2).err
    assert site.marks() == []


def test_a_ticket_counts_only_as_signed_for_its_own_farm_and_name(farm, other):
    who, ticket = slaves.Incarnation("01", 1), Ticket(number=1, nonce="mine")
    name = slaves.ticket_name(who, 1, "1.1", "a")
    unkeyed = FarmFolder(farm.root, Manifest(1, farm.manifest.id), farm.disk)
    farm.ensure_folder("tickets/01")

    def claim(content):
        Path(farm.path(name)).write_bytes(content)
        return slaves.claim_ticket(farm, who, name)

    assert claim(farm.checksum.line(name, 0, ticket)) == ticket
    assert claim(farm.checksum.line(name, 0, ticket).replace(b"mine", b"evil")) is None
    assert claim(farm.checksum.line(f"{name}2", 0, ticket)) is None
    assert claim(other.checksum.line(name, 0, ticket)) is None
    assert claim(unkeyed.checksum.line(name, 0, ticket)) is None


def test_altered_and_foreign_submissions_and_scripts_never_run(site, farm, other, env):
    site.run("submit", ":::", mark("foreign"), "--flags", "other", env=env)
    for folder in ("feeds", "inbox", "ledger"):
        shutil.copytree(other.path(folder), farm.path(folder), dirs_exist_ok=True)
    site.write("tasks/a.sh", mark("script"))
    site.write("program.sh", mark("program"))
    site.run("submit", "tasks", env=env)
    site.run("submit", ":::", "sh program.sh", env=env)
    site.run("submit", ":::", mark("good"), env=env)
    site.run("submit", ":::", mark("sound"), env=env)
    site.write("tasks/a.sh", mark("evil"))
    site.write("program.sh", mark("evil"))
    forge(site.flags.glob("feeds/*"), b"echo good", b"echo evil")
    site.start("master", env=env)
    slave = site.start("slave", "-j", "1", env=env)
    wait_until(lambda: len(site.events("completed")) == 4)
    assert site.marks() == ["sound"]
    failures = [each["reason"] for e in site.events("completed") for each in e.get("failed", [])]
    assert sum("is not what was submitted" in reason for reason in failures) == 2
    assert sum("damaged or altered" in reason for reason in failures) == 1
    assert "Traceback" not in slave.err


# Unpickling a Token, or importing the module, leaves a mark.
MODULE = """
import os
def note(word):
    with open(os.environ["SCRATCH"] + "/marks", "a") as file:
        print(word, file=file)
class Token:
    def __init__(self, word):
        self.word = word
    def __reduce__(self):
        return note, (self.word,)
def work(*arguments):
    note("code-good")
    return Token("result-good")
"""
SUBMIT = """
import os, fsdispatch, tokens
pool = fsdispatch.Executor("flags", name="night", slots=0)
pool.submit(tokens.work, tokens.Token("small-good"), tokens.Token("large-good" + " " * 20000))
pool.space().out("sent")
os._exit(0)
"""
COLLECT = """
import fsdispatch
with fsdispatch.Executor.attach("flags", "night", slots=1) as pool:
    print(repr(pool.futures()[0].exception()))
"""


@pytest.mark.parametrize("part", ["code", "small", "large", "result"])
def test_forged_code_arguments_and_results_are_never_loaded(site, farm, other, env, part):
    site.write("tokens.py", MODULE)
    site.start_program("python", "-c", SUBMIT, env=env).finish()
    if part == "result":
        site.start_program("python", "-c", COLLECT, env=env).finish()
        assert "result-good" in site.marks()
    stored = [*site.flags.glob("feeds/*"), *site.flags.glob("jobs/*/*")]
    stored = [path for path in stored if part != "result" or path.suffix == ".pack"]
    forge(stored, f"{part}-good".encode(), f"{part}-evil".encode(), other)
    collected = site.start_program("python", "-c", COLLECT, env=env)
    collected.wait(PATIENCE_SECONDS)
    assert "Damaged or altered" in collected.out + collected.err
    assert not any("evil" in word for word in site.marks())


def test_an_altered_output_is_not_passed_off_as_a_result(site, farm, env):
    site.write("tasks/big.sh", "seq 100000; echo good")
    site.run("run", "tasks", "-j", "1", env=env)
    forge(site.path.glob("tasks/*.out"), b"good", b"evil")
    shown = site.start("results", env=env)
    assert shown.wait(PATIENCE_SECONDS) != 0 and "evil" not in shown.out
    assert "altered" in shown.err and os.path.join("tasks", "big.sh.out") in shown.err
