"""flags.example stays readable, and reading it changes nothing."""

from harness import PROJECT

EXAMPLE = PROJECT / "flags.example"


def contents():
    return {path: path.is_file() and path.read_bytes() for path in EXAMPLE.rglob("*")}


def test_the_example_says_what_its_readme_does(site):
    before, env = contents(), {"FSDISPATCH_FLAGS": str(EXAMPLE)}
    status = site.status(env=env)
    assert status["tasks"] == {
        "total": 6,
        "waiting": 2,
        "running": 2,
        "done": 1,
        "failed": 1,
        "cancelled": 0,
    }
    assert [(row["id"], row["host"], row["tasks"][0]["input"]) for row in status["slaves"]] == [
        ("02", "birch", "c.sh"),
        ("03", "cedar", "d.sh"),
    ]
    assert (status["master"], status["warnings"]) == (None, [])
    log = site.run("log", env=env)
    assert "slave 02 handed back 1.4 (d.sh), 1.5 (e.sh), 1.6 (f.sh)" in log.out
    assert "--- stderr ---\nno such dataset" in site.run("show", "b.sh", env=env).out
    assert contents() == before
