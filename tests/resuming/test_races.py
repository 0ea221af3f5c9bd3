"""A job goes on while the command that was typed again judges it."""

from fsdispatch.client.outdated import judge
from fsdispatch.client.reader import FarmReader
from fsdispatch.share.locate import open_farm


def test_a_result_that_arrives_during_the_judging_is_left_for_next_time(site, monkeypatch):
    site.write("list", "echo a > a.txt\n")
    site.run("run", "list")
    reader = FarmReader(open_farm(str(site.flags)))
    state = reader.state()
    site.write("list", "echo a > a.txt\necho b > b.txt\n")
    site.run("run", "list")
    read, reads = reader.store.origins, []

    def read_while_the_job_goes_on(job, completion):
        reads.append(completion)
        if len(reads) == 2:
            reader.state()
        return read(job, completion)

    monkeypatch.setattr(reader.store, "origins", read_while_the_job_goes_on)
    assert judge(state, reader.store, state.jobs[1], knows_variables=False).reasons == {}
    assert len(state.jobs[1].completions) == 2
