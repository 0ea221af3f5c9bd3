"""A call gets what travels by value as it was sent, whichever worker or batch it is in."""

import dataclasses
import random
import types
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy
import pytest
from joblib import Parallel, delayed, parallel_config
from python_calls import terminating

import fsdispatch
from fsdispatch.calls.bytecode import uses_in
from fsdispatch.calls.copies import Functions, StoredValues
from fsdispatch.calls.encoding import pickle_result
from fsdispatch.calls.pickle_refs import pickle_context
from fsdispatch.calls.pickle_reuse import Graph
from fsdispatch.core.spec import Location

CALLS = 6

# In each script, `f` returns 1 unless it sees what an earlier call did.
STATEFUL = {
    "global dict": "P = {'n': 0}\ndef f(_): P['n'] += 1; return P['n']",
    "nested": "P = ({'n': []},)\ndef f(_): P[0]['n'].append(1); return len(P[0]['n'])",
    "rebinding": "n = 0\ndef f(_):\n global n; n += 1; return n",
    "equal value": "n = 0\ndef f(_):\n global n; old, n = n, 0.0; return int(type(old) is int)",
    "renamed key": "P = {'a': 1}\ndef f(_): P['b'] = P.pop('a', 0); return P['b']",
    "new global": "def f(_):\n global n\n try: n += 1\n except NameError: n = 1\n return n",
    "globals()": "def f(_): g = globals(); g['n'] = g.get('n', 0) + 1; return g['n']",
    "helper": "L = []\ndef g(): L.append(1)\ndef f(_): g(); return len(L)",
    "alias": "A = B = [0]\ndef f(_): B[0] += 1; return A[0]",
    "default": "def f(_, seen=[]): seen.append(1); return len(seen)",
    "keyword default": "def f(_, *, seen={}): seen[len(seen)] = 1; return len(seen)",
    "attribute": "def f(_): f.n = getattr(f, 'n', 0) + 1; return f.n",
    "closure": "def m():\n n = 0\n def f(_):\n  nonlocal n; n += 1; return n\n return f\nf = m()",
    "partial": "from functools import *\nf = partial(lambda s, _: s.add(len(s)) or len(s), set())",
    "method": "class M:\n n = 0\n def f(self, _): self.n += 1; return self.n\nf = M().f",
    "slots": "class M:\n __slots__ = 'n',\n def f(s, _): s.n += 1; return s.n\n"
    "m = M(); m.n = 0; f = m.f",
    "class attribute": "class M: n = 0\ndef f(_): M.n += 1; return M.n",
    "inherited": "class B: n = 0\nclass M(B): pass\ndef f(_): M.n += 1; return M.n",
    "builtin method": "L = []; add = L.append\ndef f(_): add(1); return len(L)",
    "enum": "import enum\nclass E(enum.Enum): A = 1\n"
    "def f(_): E.A.n = getattr(E.A, 'n', 0) + 1; return E.A.n",
    "enum's value": "import enum\nclass E(enum.Enum): A = [0]\n"
    "def f(_): E.A.value[0] += 1; return E.A.value[0]",
    "enum's attribute": "import enum\nclass E(enum.Enum):\n A = 0\n"
    " def __init__(self, n): self.n = n\ndef f(_): E.A.n += 1; return E.A.n",
    "class's list": "class M: L = []\ndef f(_): M.L.append(1); return len(M.L)",
    "deleted attribute": "class M: n = 1\ndef f(_): n = M.n; del M.n; return n",
    "iterator": "I = iter(range(1, 99))\ndef f(_): return next(I)",
    "Random": "import random\nR = random.Random(1)\ndef f(_): return int(R.randrange(100) == 17)",
    "default_rng": "import numpy\nR = numpy.random.default_rng(1)\n"
    "def f(_): return int(R.random() == numpy.random.default_rng(1).random())",
    "large array": "import numpy\nA = numpy.zeros(1 << 18)\ndef f(_): A[5] += 1; return int(A[5])",
    "large list": "L = [0] * 20_000\ndef f(_): L[5] += 1; return L[5]",
}


def script(text):
    namespace = {"__name__": "__main__"}
    exec(text, namespace)
    return namespace


@pytest.fixture(scope="module")
def pool():
    yield from terminating(slots=1)


def by_submit(pool, f, items):
    return [each.result() for each in [pool.submit(f, item) for item in items]]


def by_map(pool, f, items):
    return list(pool.map(f, items))


def by_spawn(pool, f, items):
    def parent():
        return fsdispatch.spawn(list, [fsdispatch.spawn(f, item) for item in items])

    return pool.submit(parent).result()


def by_joblib(pool, f, items):
    with parallel_config(backend=pool.joblib_backend()):
        return Parallel(batch_size=3)(delayed(f)(item) for item in items)


def by_dask(pool, f, items):
    import dask

    return list(dask.compute(*(dask.delayed(f)(item) for item in items), scheduler=pool))


WAYS = [by_submit, by_map, by_spawn, by_joblib, by_dask]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.slow
def test_no_call_sees_what_another_did_to_its_function(pool, way):
    found = {name: way(pool, script(text)["f"], range(CALLS)) for name, text in STATEFUL.items()}
    assert found == {name: [1] * CALLS for name in STATEFUL}


@pytest.mark.parametrize("way", WAYS[:4])
def test_no_call_sees_what_another_did_to_an_argument(pool, way):
    def bump(values):
        values[0] += 1
        return int(values[0])

    def bump_class(instance):
        type(instance).n = getattr(instance, "n", 0) + 1
        return instance.n

    for shared in ([0], [0] * 20_000, numpy.zeros(1 << 20), pool.submit(lambda: [0])):
        if way is not by_spawn or not isinstance(shared, fsdispatch.Promise):
            assert way(pool, bump, [shared] * CALLS) == [1] * CALLS
    assert way(pool, bump_class, [script("class M: pass")["M"]()] * CALLS) == [1] * CALLS


def test_a_later_call_of_a_batch_cannot_change_an_earlier_result(pool):
    f = script("L = []\ndef f(n):\n if n == 5: L.append(n)\n return L")["f"]
    assert by_joblib(pool, f, range(6)) == [[]] * 5 + [[5]]


@pytest.mark.parametrize(
    "change",
    ["P['n'] = 1", "P = {'n': 1}", "M.n = 1", "m.n = 1", "g.__defaults__ = (1,)", "g.n = 1"],
)
def test_a_change_in_the_client_reaches_the_next_call(pool, change):
    namespace = script(
        "P = {'n': 0}\nclass M: n = 0\nm = M()\ndef g(n=0): return n\ng.n = 0\n"
        "def f(_): return P['n'] + m.n + g() + g.n"
    )
    assert by_submit(pool, namespace["f"], range(3)) == [0] * 3
    exec(change, namespace)
    assert by_submit(pool, namespace["f"], range(3)) == [1] * 3


def test_a_result_changes_no_class_of_the_client_or_of_a_dependant(pool):
    class Model:
        rate = 1

    def spoil():
        Model.rate = 99
        return Model()

    spoiled = pool.submit(spoil)
    assert type(spoiled.result()) is Model and Model.rate == 1
    assert pool.submit(lambda _: Model.rate, spoiled).result() == 1


@pytest.mark.parametrize("way", WAYS)
def test_the_functions_of_random_and_numpy_draw_from_the_workers_generator(pool, way):
    for f in (
        script("from random import gauss\nf = lambda _: gauss(0, 1)")["f"],
        script("from random import random\nf = lambda _: random()")["f"],
        script("from numpy.random import rand\nf = lambda _: rand()")["f"],
        partial(random.uniform, 0),
        numpy.random.normal,
        partial(numpy.random.uniform, 0),
    ):
        assert len(set(way(pool, f, [1] * CALLS))) == CALLS


def test_a_call_can_seed_the_generator_that_it_draws_from(pool):
    f = script("from random import random, seed\nf = lambda n: seed(n) or random()")["f"]
    assert by_map(pool, f, range(3)) == [random.Random(n).random() for n in range(3)]


def test_a_generator_that_many_calls_would_copy_is_warned_of_once(caplog):
    f = script("import numpy\nR = numpy.random.default_rng()\ndef draw(_): return R.random()")
    with fsdispatch.Executor(slots=1) as pool:
        pool.submit(f["draw"], 0)
        pool.map(random.gauss, [0])
        assert not caplog.messages
        assert len(set(by_submit(pool, f["draw"], range(3)))) == 1
    (message,) = caplog.messages
    assert "'draw'" in message and "the same numbers" in message


def test_another_thread_cannot_add_to_whichever_call_is_running(pool):
    def in_a_thread(*call):
        with ThreadPoolExecutor() as threads:
            return threads.submit(*call).result()

    for call in ((fsdispatch.spawn, int), (pool.space().out, 1)):
        assert "own thread" in str(pool.submit(in_a_thread, *call).exception())


def test_module_state_lasts_in_a_worker_but_not_into_the_next_job(site):
    def count(_):
        import string

        string.calls = getattr(string, "calls", 0) + 1
        return string.calls

    site.start("slave", "-j", "1")
    for _ in range(2):
        with fsdispatch.Executor(site.flags) as pool:
            assert by_submit(pool, count, range(3)) == [1, 2, 3]


def test_a_function_that_changes_nothing_is_loaded_no_more_than_twice(monkeypatch):
    @dataclasses.dataclass
    class Model:
        size: int

        def fit(self):
            return self.size

    monkeypatch.setattr(pickle_context, "is_worker", True)
    table, point = dict.fromkeys(range(500), ()), namedtuple("Point", "x")(1)
    for function in (Model(1).fit, lambda: table[point.x], partial(random.gauss, 0, 1)):
        functions, pickled = Functions(), pickle_result(function)
        copies = []
        for _ in range(4):
            copies.append(functions.get(pickled)[0])
            copies[-1]()
        assert copies[1] is copies[2] is copies[3]


def test_what_could_change_unnoticed_is_not_watched():
    for value in (bytearray(1), numpy.zeros(1), random.Random(), types.ModuleType("made up")):
        assert not Graph(is_copy=False).add_function(lambda value=value: value)


@pytest.mark.parametrize(
    ("use", "may_change"),
    [
        *((use, False) for use in ("T[k]", "T[g(k) + 1, 2]", "T[k:5]", "T.get(k)", "k in T")),
        *((use, False) for use in ("len(T)", "lambda: T[k]")),
        *((use, True) for use in ("T[k] = 1", "T[k] += 1", "del T[k]", "T[k:5] = []", "T.pop()")),
        *((use, True) for use in ("g(T)", "g(T, k)[0]", "(T, k)[0]", "x = T", "(T or k)[0] = 1")),
        *((use, True) for use in ("T[T[k]] = 1", "g(len, T)", "[T.pop() for _ in k]", "return T")),
    ],
)
def test_only_a_look_up_is_known_to_leave_a_table_alone(use, may_change):
    code = script(f"def f(k):\n {use}")["f"].__code__
    assert (uses_in(code).lookup_depths["T"] == 0) == may_change


ROWS = (
    "import dataclasses\n@dataclasses.dataclass\nclass Row: tags: list\n"
    "T = [{'n': 0, 'tags': [0]} for _ in range(2000)]\n"
    "D = {'rows': T[:], 1: T[1]}\nR = [Row([0]) for _ in T]\n"
)


def load_and_call(text, monkeypatch):
    """Return the copy that served each call, and the results."""
    monkeypatch.setattr(pickle_context, "is_worker", True)
    functions, pickled = Functions(), pickle_result(script(ROWS + text)["f"])
    calls = [(copy := functions.get(pickled), copy[0](n)) for n in range(CALLS)]
    return [copy for copy, _ in calls], [result for _, result in calls]


@pytest.mark.parametrize(
    "use",
    [
        *("T[k]['n']", "sum(T[k]['tags'])", "dict(T[k])['n']", "D['rows'][k]['n']", "R[k].tags[0]"),
        *("D.get(1)['n']", "D.get(0, [0]).pop()", "T[k : k + 2].pop()['n']", "len(T) * (9 in D)"),
    ],
)
def test_a_large_table_is_checked_only_where_a_call_has_used_it(use, monkeypatch):
    copies, results = load_and_call(f"def f(k): return {use}", monkeypatch)
    assert results == [0] * CALLS and len(set(copies[1:])) == 1
    monkeypatch.setattr(copies[-1][1].__self__._whole, "is_unchanged", pytest.fail)
    assert copies[-1][1]()


@pytest.mark.parametrize(
    "change",
    [
        *("T[1]['tags'][0] = 1", "T[1]['tags'] = [1]", "row = T[1]; row['tags'].insert(0, 1)"),
        *("T[:3][1]['tags'][0] = 1", "s = slice(3); T[s][1]['tags'][0] = 1", "g(T[1])", "h()"),
        *("D[1]['tags'][0] = 1", "g(D.get(1))", "g(D['rows'][1])", "T[1] = {'tags': [1]}"),
        *("[T[n]['n'] for n in range(2000)]; g(T[1])", "g(T[1]); [T[n] for n in range(2000)]"),
        *("Finder() in T", "g(globals()['T'][1])", "rebind()"),
    ],
)
def test_no_change_to_a_large_table_goes_unnoticed(change, monkeypatch):
    text = (
        "def g(row): row['tags'][0] = 1\ndef h():\n for row in T: g(row)\n"
        "def rebind():\n global T; T = [{'tags': [1]}] * 2\n"
        "class Finder:\n def __eq__(self, row): g(row)\n"
        f"def f(k):\n before = T[1]['tags'][0]\n if k == 3: {change}\n"
        " return before, T[1]['tags'][0]"
    )
    assert load_and_call(text, monkeypatch)[1] == [(0, int(k == 3)) for k in range(CALLS)]


def test_a_function_with_a_large_table_can_be_spawned(pool):
    text = "import fsdispatch\ndef f(k): return fsdispatch.spawn(f, 0) if k else T[k]['tags']"
    assert by_map(pool, script(ROWS + text)["f"], range(4)) == [[0]] * 4


def test_the_values_of_one_call_stay_cached_however_large(monkeypatch):
    monkeypatch.setattr("fsdispatch.calls.copies.STORED_CACHE_BYTES", 10)
    reads = []
    stored = StoredValues(lambda at: reads.append(at.file) or pickle_result([1]))
    for call in ("ab", "ab", "c", "a"):
        stored.in_use.clear()
        assert [stored.load(Location(name, 0, 8)) for name in call] == [[1]] * len(call)
    assert reads == list("abca")
