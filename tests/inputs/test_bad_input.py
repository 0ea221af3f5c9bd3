"""Each mistake gets one message with its cause and remedy, and nothing is lost or run."""

import stat

import pytest


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run nowhere", "Cannot read nowhere: No such file or directory. Check the path"),
        ("master empty", "empty holds no tasks. A script needs a #! line"),
        ("run blank.txt", "blank.txt holds no tasks"),
        ("run tasks --flags tasks", "tasks is not a farm"),
        ("slave --flags tasks", "tasks is not a farm"),
        ("master tasks --flags mount/gone/flags", "If it is on a share, mount that"),
        ("status", "There is no farm at"),
        ("run tasks --flags newer", "Upgrade fsdispatch"),
        ("run tasks --interpreter nosuch", "--interpreter nosuch was not found. Install it"),
        ("submit tasks --interpreter 'x", "--interpreter has a quote that is never closed"),
        ("run --array 1-3", "Say what to do with these values"),
        ("run --array 1-999999999999 --command echo", "tasks"),
        ("slave --id ../x", "--id may have"),
    ],
)
def test_a_mistake_is_refused_before_a_farm_is_made(site, arguments, message):
    site.write("tasks/a.sh", "echo a")
    site.write("blank.txt", "\n \n")
    site.write("newer/farm.json", '{"format": 99, "id": "x"}')
    (site.path / "empty").mkdir()
    before = sorted(site.path.rglob("*"))
    refused = site.run(*arguments.split(), status=2)
    assert message in refused.err
    assert (refused.out, refused.err.count("\n")) == ("", 1)
    assert sorted(site.path.rglob("*")) == before


def test_names_that_the_farm_does_not_know_are_refused(site):
    site.run("run", ":::", "true")
    for command, message in [
        ("results 7", "no job called 7"),
        ("show 1.9", "no task 1.9"),
        ("cancel ²", "no task ²"),
        ("quit 44", "no slave 44"),
        ("submit ::: true --after typo", "--after names no job: typo"),
    ]:
        assert message in site.run(*command.split(), status=2).err
    assert len(site.status()["jobs"]) == 1


def test_a_missing_program_fails_its_task_alone(site):
    site.write("tasks/a", "#!/no/such/interpreter\n")
    site.write("tasks/b.sh", "echo fine")
    run = site.run("run", "tasks", status=1)
    assert "a failed:" in run.err and "interpreter was not found" in run.err
    assert (site.path / "tasks/b.sh.out").read_text() == "fine\n"


def test_a_new_farm_is_found_by_default_is_private_and_is_refused_once_it_is_not(site):
    unnamed = {"FSDISPATCH_FLAGS": None}
    site.run("run", ":::", "echo hi", env=unnamed)
    assert site.run("results", env=unnamed).out == "hi\n"
    paths = [site.flags, *site.flags.rglob("*")]
    assert [path for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077] == []
    site.flags.chmod(0o777)
    assert "Anyone can write" in site.run("slave", status=2).err


def test_a_farm_whose_creation_was_cut_short_needs_no_repair(site):
    site.write("flags/farm.json", "")
    (site.flags / "feeds").mkdir()
    assert site.run("run", ":::", "echo hi").out == "hi\n"
