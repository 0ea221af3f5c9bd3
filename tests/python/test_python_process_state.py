"""What a call does to its process is undone, and what an import does lasts."""

import random

import numpy
import pytest
from joblib import Parallel, delayed, parallel_config
from python_calls import terminating

import fsdispatch

IMPORTS = (
    "import contextvars, decimal, gc, io, locale, numpy, os, random, signal, socket, sys, time, "
    "warnings\n"
)
# Each is a change, and an expression that shows it.
CHANGES = [
    ("os.environ['NEW'] = '1'", "os.environ.get('NEW'), os.system('test -n \"$NEW\"')"),
    ("del os.environ['FSDISPATCH_CPUS']", "os.environ.get('FSDISPATCH_CPUS')"),
    ("os.environ['TZ'] = 'XYZ-7'; time.tzset()", "time.localtime(0).tm_hour"),
    ("os.chdir('/')", "os.getcwd()"),
    ("os.umask(0o71)", "os.umask(mask := os.umask(0)), mask"),
    ("sys.path.insert(0, '/nowhere')", "sys.path[:]"),
    ("sys.argv = ['tool', '-v']", "sys.argv"),
    ("sys.setrecursionlimit(4321)", "sys.getrecursionlimit()"),
    ("sys.set_int_max_str_digits(0)", "sys.get_int_max_str_digits()"),
    ("sys.stdout = io.StringIO()", "type(sys.stdout).__name__"),
    ("warnings.filterwarnings('error', 'mine')", "'mine' in str(warnings.filters)"),
    ("gc.disable()", "gc.isenabled()"),
    ("socket.setdefaulttimeout(1)", "socket.getdefaulttimeout()"),
    ("locale.setlocale(locale.LC_TIME, 'C.UTF-8')", "locale.setlocale(locale.LC_TIME)"),
    ("signal.signal(signal.SIGUSR2, print)", "signal.getsignal(signal.SIGUSR2) is print"),
    ("signal.alarm(5000)", "signal.getitimer(signal.ITIMER_REAL)[0] > 0"),
    ("decimal.getcontext().prec = 3", "str(decimal.Decimal(1) / 3)"),
    ("numpy.seterr(all='raise')", "numpy.geterr()"),
    ("numpy.set_printoptions(precision=2)", "str(numpy.array([1 / 3]))"),
]


@pytest.fixture(scope="module")
def pool():
    yield from terminating(slots=1)


@pytest.fixture
def run():
    def run(statements, expression="None"):
        exec(IMPORTS + statements, namespace := {})
        return eval(expression, namespace)

    return run


@pytest.fixture
def module(tmp_path):
    """Write a module, and return the statements that import it."""

    def write(text):
        (tmp_path / f"{tmp_path.name}.py").write_text(IMPORTS + text)
        return f"sys.path.append({str(tmp_path)!r}); import {tmp_path.name}"

    return write


def in_one_batch(pool, f, *columns):
    with parallel_config(backend=pool.joblib_backend()):
        return Parallel(batch_size=99)(delayed(f)(*row) for row in zip(*columns, strict=True))


@pytest.mark.parametrize("way", [fsdispatch.Executor.map, in_one_batch])
def test_a_call_sees_no_setting_of_an_earlier_one(pool, run, way):
    for change, shown in CHANGES:
        before, during, after = way(pool, run, ["", change, ""], [shown] * 3)
        assert before == after != during, change


def test_the_folder_is_reset_after_compiled_code_has_changed_it(pool, run):
    change = "import ctypes; ctypes.CDLL(None).chdir(b'/')"
    before, during, after = pool.map(run, ["", change, ""], ["os.getcwd()"] * 3)
    assert before == after != during


def test_what_an_import_sets_lasts_but_not_what_its_call_had_set(run, module):
    changes = [each for each in CHANGES if "sys.path" not in each[0]]
    shown = "[" + ", ".join(f"({expression})" for _, expression in changes) + "]"
    imports = module("\n".join(change for change, _ in changes) + "\nsys.path.insert(0, '/its')")
    own = "os.environ['OWN'] = '1'; decimal.getcontext().rounding = decimal.ROUND_UP\n"
    with fsdispatch.Executor(slots=1) as pool:
        before = pool.submit(run, "", shown).result()
        pool.submit(run, own + imports).result()
        pool.submit(run, "decimal.getcontext().prec = 9; os.environ['NEW'] = ''").result()
        after = pool.submit(run, "", shown).result()
        assert [a for a, b in zip(before, after, strict=True) if a == b] == []
        assert "0.333" in after and ("1", 0) in after
        path, has_own = pool.submit(run, "", "sys.path, 'OWN' in os.environ").result()
    assert path[0] == "/its" and not has_own and not any(f"{each!r}" in imports for each in path)


@pytest.mark.parametrize(
    "seed",
    [
        "random.seed(1); numpy.random.seed(1)",
        "random.setstate(random.Random(1).getstate())\n"
        "numpy.random.set_state(numpy.random.RandomState(1).get_state())",
        "numpy.random.set_bit_generator(numpy.random.PCG64(1))",
        "random.seed(1); random.gauss(); numpy.random.seed(1); numpy.random.randn()",
    ],
)
def test_a_seed_reaches_no_later_call(pool, run, seed):
    draws = list(pool.map(run, [seed, ""] * 3, ["random.gauss(), numpy.random.randn()"] * 6))
    assert len({number for pair in draws[1::2] for number in pair}) == 6


def test_a_seed_that_an_import_sets_reaches_no_call(pool, run, module):
    imports = module("random.seed(1); numpy.random.seed(1)")
    python, legacy = pool.submit(run, imports, "random.random(), numpy.random.rand()").result()
    assert python != random.Random(1).random() and legacy != numpy.random.RandomState(1).rand()


def test_a_calls_seed_outlasts_an_import_that_draws(pool, run, module):
    text = "random.seed(2); numpy.random.seed(2); " + module("random.random(); numpy.random.rand()")
    draws = set(pool.map(run, [text] * 2, ["random.random(), numpy.random.rand()"] * 2))
    assert draws == {(random.Random(2).random(), numpy.random.RandomState(2).rand())}


@pytest.mark.parametrize(
    "misuse",
    [
        "sys.stdout.close()",
        "sys.stdout = None",
        "sys.stdout = io.TextIOWrapper(sys.stdout.buffer)",
        "sys.stdout = io.TextIOWrapper(sys.stdout.detach())",
    ],
)
def test_a_call_prints_whatever_an_earlier_one_did_to_the_stream(pool, run, misuse, capsys):
    list(pool.map(run, [misuse, "gc.collect(); print('hello')"]))
    assert capsys.readouterr().out == "hello\n"
