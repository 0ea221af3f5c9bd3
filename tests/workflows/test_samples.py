"""Samples, groups, parameters and the options of single steps."""

import re

import pytest
from harness import mark
from test_flows import LEAF, OUT, RUN, answer, step
from test_reruns import dry_run, ran

from fsdispatch import Farm
from fsdispatch.errors import FarmError
from fsdispatch.inputs.job_source import JobRequest
from fsdispatch.workflows.plan import read_plan
from fsdispatch.workflows.workflow import Workflow

SAMPLES = '[inputs]\nsamples = { table = "samples.csv" }\n'
SHEET = "sample,kind,reads,note\ns10,x,in/s10.txt,\ns2,y,in/s2.txt,\ns3,x,in/s3.txt,\n"
STUDY = (
    SAMPLES
    + step(
        "split",
        f"{mark('{sample}')}; grep -qv bad {{reads}} || exit 3; split -l 1 {{reads}} {{parts}}/",
        each='"samples"',
        outputs='{ parts = "parts/" }',
    )
    + step(
        "label",
        "echo {kind}{chunk}$(cat {part}) > {out}",
        inputs='{ part = "split.parts/a{chunk}" }',
        each='"part"',
        outputs=OUT,
    )
    + step(
        "merge",
        "cat {parts} > {bam}; echo {sample} > {bam}.bai",
        inputs='{ parts = "label.out" }',
        by='"sample"',
        outputs='{ bam = "{sample}.bam", bai = "{sample}.bam.bai" }',
    )
    + step(
        "group",
        f"{mark('{kind}')}; echo {{sample}} $(cat {{bams}}) > {{out}}",
        inputs='{ bams = "merge.bam" }',
        by='"kind"',
        outputs='{ out = "{kind}.txt" }',
    )
    + '[outputs]\nbams = "merge.bam"\nkinds = "group.out"\n'
)


def published(site, name):
    return sorted(path.name for path in site.path.glob(f"flow.toml.results/{name}/*"))


@pytest.mark.slow
def test_samples_are_split_and_joined_by_group_and_only_a_changed_one_runs_again(site):
    site.write("flow.toml", STUDY)
    site.write("samples.csv", SHEET)
    for name, text in {"s10": "1\n2\n", "s2": "3\n", "s3": "4\n", "s4": "5\n"}.items():
        site.write(f"in/{name}.txt", text)
    assert ran(site) == ["s10", "s2", "s3", "x", "y"]
    assert answer(site, "kinds/x.txt") == "s3 s10 xa4 xa1 xb2\n"
    site.write("samples.csv", SHEET.replace(",\n", ",unused\n") + "s4,y,in/s4.txt,\n")
    assert dry_run(site)["split s4"] == "new"
    assert ran(site) == ["s4", "y"]
    site.write("in/s3.txt", "bad\n")
    assert ran(site, status=1) == ["s3"]
    assert published(site, "bams") == [f"s{n}.bam{end}" for n in (10, 2, 4) for end in ("", ".bai")]
    assert published(site, "kinds") == ["y.txt"] and not published(site, "edited.*")


def test_patterns_pair_on_their_names_and_an_index_lies_beside_its_file(site):
    for name in ("a_1", "a_2", "b_1"):
        site.write(f"in/{name}.r1", name)
        site.write(f"in/{name[2]}/{name[0]}.r2", name[::-1])
    flow = '[inputs]\nr1 = "in/{sample}_{lane}.r1"\nr2 = "in/{lane}/{sample}.r2"\n'
    flow += step("pair", "cat {r1} {r2} > {o}", each='["r1", "r2"]', outputs='{ o = "{lane}.bam" }')
    taken = 'bam = "pair.o"'
    index = '{ o = "{bam/}.bai" }'
    flow += step(
        "index", "echo {sample} > {o}", inputs=f"{{ {taken} }}", each='"bam"', outputs=index
    )
    command = "for f in {bam}; do cat $f $f.bai; done > {out}"
    flow += step("all", command, inputs=f'{{ {taken}, bai = "index.o" }}', outputs=OUT)
    site.write("flow.toml", flow + '[outputs]\nout = "all.out"\nbams = "pair.o"')
    site.run(*RUN)
    assert published(site, "bams/a") == ["1.bam", "1.bam.bai", "2.bam", "2.bam.bai"]
    assert answer(site) == "a_11_aa\na_22_aa\nb_11_bb\n"
    assert dry_run(site) == {}


def test_includes_nest_and_a_join_inside_one_takes_only_its_own_piece(site):
    def halves(action):
        cut = step("cut", "split -n l/2 {text} {o}/", outputs='{ o = "o/" }')
        inner = f'[steps.inner]\n{action}\ninputs = {{ text = "cut.o" }}\neach = "text"\n'
        join = step("join", "echo [$(cat {o})] > {out}", inputs='{ o = "inner.out" }', outputs=OUT)
        return '[params]\nend = ""\n[inputs]\ntext = "text"\n' + cut + inner + join

    site.write("text", "1\n2\n3\n4\n")
    site.write(
        "half.toml", halves(f'command = "echo $(cat {{text}}){{end}} > {{out}}"\noutputs = {OUT}')
    )
    site.write("flow.toml", halves('include = "half.toml"\nparams = { end = "{end}" }'))
    site.run(*RUN, "--set", "end=!")
    assert answer(site) == "[[1! 2!] [3! 4!]]\n"


def test_a_step_has_its_own_options_and_runs_again_for_a_parameter_that_it_uses(site):
    command = f"{mark('own')}; echo $FSDISPATCH_CPUS $V {{rate}} > {{out}}"
    flow = "[params]\nrate = 1e-5\ncores = 2\n"
    flow += step("own", command, outputs=OUT, cpus='"{cores}"', setup='"export V=1"', needs='"Big"')
    flow += step("flaky", f"{mark('flaky')}; [ $FSDISPATCH_ATTEMPT = 2 ]", retries=1, memory='"1M"')
    site.write("flow.toml", flow + step("slow", "sleep 600", timeout=0.05))
    assert ran(site, "-j", "2", "--tag", "big", status=1) == ["flaky", "flaky", "own"]
    assert answer(site) == "2 1 1e-5\n"
    assert dry_run(site, "--set", "rate=2", "--set", "cores=1").keys() == {"own", "slow"}


def test_clean_removes_superseded_attempts_unless_a_kept_output_may_name_them(site):
    first = step("first", "echo {word} > {out}; echo > {same}", outputs='{ out = "o", same = "s" }')
    second = step("second", "echo {same} > {out}", inputs='{ same = "first.same" }', outputs=OUT)
    path = site.write("flow.toml", '[params]\nword = ""\n' + first + second)
    with Farm(site.flags, create=True) as farm:
        for word in (1, 2, 3):
            farm.run(path, params={"word": word}, slots=1)
        farm.clean()
    left = sorted(each.read_text() for each in site.path.glob("*.results/steps/first/*/o"))
    assert left == ["1\n", "3\n"] and len(published(site, "steps/first")) == 2


EACH = step("a", "echo {sample} {reads} > {out}", each='"samples"', outputs=OUT)
PAIR = step("a", "cat {other}", each='["samples", "other"]')
JOIN = step("b", "cat {x}", inputs='{ x = "a.out" }')
REFUSALS = {
    "Use one of .*{kind}": SAMPLES + EACH.replace("{reads}", "{raeds}"),
    "2 rows .* have kind = x": SAMPLES.replace(" }", ', key = "kind" }') + EACH,
    "no column smaple. Did you mean": SAMPLES.replace(" }", ', key = "smaple" }') + EACH,
    "in/s9.txt: no such file.* reads of s9": SAMPLES.replace("samples.csv", "lost.csv") + EACH,
    "with sample = s10: other lacks": SAMPLES + 'other = "in/{sample}.fq"\n' + PAIR,
    "no name in common": SAMPLES + 'other = "in/{smaple}.fq"\n' + PAIR,
    "both have sample = s2": '[inputs]\nx = "in/{sample}.*"\n' + LEAF,
    "by names 'knid'.* Did you mean kind": SAMPLES + EACH + JOIN + 'by = "knid"',
    "note is '' in x": SAMPLES + EACH + JOIN + 'by = "note"',
    "has {sample}, which is not one": SAMPLES
    + EACH
    + step("b", "cat {x} > {o}", inputs='{ x = "a.out" }', outputs='{ o = "{sample}" }'),
    "a s2: output out would be called ''": SAMPLES + EACH.replace("out.txt", "{note}"),
    "both a value of samples and": "[params]\nsample = 1\n" + SAMPLES + EACH,
    "not name the entries": LEAF + JOIN.replace("a.out", "a.out/*"),
    "cpus cannot be '1.5'": LEAF + "cpus = 1.5",
    "memory cannot be 'lots'": LEAF + 'memory = "lots"',
    "timeout cannot be '0'": LEAF + "timeout = 0",
}


@pytest.mark.parametrize(("complaint", "text"), REFUSALS.items(), ids=list(REFUSALS))
def test_a_mismatch_is_refused_beforehand(site, complaint, text):
    site.write("samples.csv", SHEET)
    site.write("lost.csv", SHEET + "s9,x,in/s9.txt,\n")
    for name in ("s2.txt", "s3.txt", "s10.txt", "s2.fq", "s3.fq"):
        site.write(f"in/{name}", "")
    with pytest.raises(FarmError) as refusal:
        Workflow(str(site.write("flow.toml", text)), JobRequest())
    assert re.search(complaint, str(refusal.value))


def test_an_unknown_parameter_is_refused(site):
    path = str(site.write("flow.toml", "[params]\nrate = 1\n" + LEAF))
    with pytest.raises(FarmError, match=r"no parameter rat\. Did you mean rate"):
        Workflow(path, JobRequest(params=["rat=2"]))


def test_a_program_that_is_only_redirected_needs_no_shell_and_is_named_if_it_fails(site):
    site.write("parent", "#!/bin/sh\ncat; ps -o comm= -p $PPID\n").chmod(0o755)
    flow = '[inputs]\ntext = "parent"\n' + step("a", "./parent < {text} > {out}", outputs=OUT)
    site.write("flow.toml", flow + step("b", "grep absent {text} > {no}", outputs='{ no = "no" }'))
    assert "exit 1 from `grep absent {text} > {no}`" in site.run(*RUN, status=1).err
    assert answer(site).startswith("#!") and not answer(site).endswith("bash\n")


def test_a_sheet_that_an_earlier_job_will_make_may_have_any_column(site):
    site.write("one.toml", '[inputs]\nrow = ""\n' + step("a", "echo {sample} > {out}", outputs=OUT))
    flow = SAMPLES + '[steps.a]\ninclude = "one.toml"\ninputs = { row = "samples" }\neach = "row"\n'
    path = site.write("flow.toml", flow + JOIN + 'each = "x"\nby = "kind"')
    assert len(read_plan(str(path), may_lack_inputs=True).steps) == 2
