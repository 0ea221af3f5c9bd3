"""Tuple spaces work as in the Linda language, and the ledger holds them."""

import ast
import math
import sys
import time
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from fsdispatch.calls.encoding import pickle_result
from fsdispatch.calls.errors import TransactionError
from fsdispatch.calls.pickle_refs import unpickle
from fsdispatch.calls.promise import countdown
from fsdispatch.calls.running import running_call
from fsdispatch.core.messages import Fields, Pattern, Put, Seek, Settle, Withdraw
from fsdispatch.core.spaces import LITERAL, PICKLED, matches
from fsdispatch.stored_names import name_of

if TYPE_CHECKING:  # It is slow to import, and a worker needs it only once a space is used.
    from fsdispatch.calls.shared_session import SharedSession

MAX_TUPLE_BYTES = 1 << 20
WITHDRAW_SECONDS = 5.0
_LITERAL_DEPTH = 20
_LITERAL_ITEMS = 100
_SCALARS = (type(None), bool, int, str, bytes)
_NUMPY_KINDS = {"bool_": bool, "integer": int, "floating": float, "str_": str, "bytes_": bytes}


class Space:
    """A tuple space is a bag of tuples that tasks and clients write, and find by template.

    Get one from `Executor.space`, or in a task from `fsdispatch.space`. It can also be a call's
    argument. A tuple holds any picklable values, up to 1 MB, and lasts as long as the farm.

    In a template, a type matches any value of exactly that type, `...` matches anything, and
    any other value matches an equal one of the same type. numpy's numbers, booleans and strings
    count as Python's.
    """

    def __init__(self, session: Callable[[], "SharedSession"], name: str, *, in_task: bool) -> None:
        if not (isinstance(name, str) and name and name.isprintable()):
            raise ValueError(f"A tuple space's name must be printable text, not {name!r}.")
        self.name = name
        self._session = session
        self._in_task = in_task

    def __reduce__(self) -> tuple[Any, ...]:
        return space, (self.name,)

    def out(self, *values: object) -> None:
        """Write a tuple. In a task or a transaction, it appears only when that commits."""
        session, fields = self._session(), [_field(value) for value in values]
        transaction = session.per_thread.transaction
        if sum(len(text) for _, text in fields) > MAX_TUPLE_BYTES:
            raise ValueError("A tuple may take 1 MB. Put larger data in a file, and name that.")
        if self._in_task and not transaction:
            running_call("A tuple space").effect.puts.append((self.name, fields))
            return
        serial = session.send(Put(self.name, [fields], transaction))
        if not transaction:
            session.await_answer(serial)

    def take(self, *template: object, timeout: float | None = None) -> tuple[Any, ...]:
        """Remove and return the oldest tuple that matches. No one else gets it.

        It waits for a match, and raises `TimeoutError` after `timeout` seconds. A task holds its
        slot while it waits, and its takes come back if it fails.
        """
        return self._seek(template, timeout, take=True)

    def read(self, *template: object, timeout: float | None = None) -> tuple[Any, ...]:
        """Return the oldest tuple that matches, and leave it there. It waits as `take` does."""
        return self._seek(template, timeout, take=False)

    def browse(self, *template: object) -> list[tuple[Any, ...]]:
        """Return the tuples that match now, oldest first. With no template, return them all."""
        session, pattern = self._session(), _pattern(template)
        session.catch_up()
        with session.changed:
            known = session.state.spaces.named.get(self.name)
            found = list(known.tuples.values()) if known else []
        return [_values(fields) for fields in found if not template or matches(pattern, fields)]

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Make this thread's takes and writes count only if the `with` block ends normally.

        It covers every space of the farm. If this process is out of touch with the farm for a
        whole lease, it is rolled back and raises `TransactionError`.
        """
        session = self._session()
        if session.per_thread.transaction:
            yield
            return
        name = session.per_thread.transaction = session.new_name()
        try:
            yield
        except BaseException:
            session.send(Settle(name, commit=False))
            raise
        finally:
            session.per_thread.transaction = None
        if session.ask_space(name, None, Settle(name, commit=True))[1] is None:
            raise _rolled_back()

    def _seek(
        self, template: tuple[object, ...], timeout: float | None, *, take: bool
    ) -> tuple[Any, ...]:
        session, pattern = self._session(), _pattern(template)
        transaction, seconds_left = session.per_thread.transaction, countdown(timeout)
        owner = transaction or (running_call("A tuple space").attempt if self._in_task else None)
        while True:
            name = session.new_name()
            seek, fields = Seek(name, self.name, pattern, take, owner), None
            try:
                answered, fields = session.ask_space(name, seconds_left(), seek)
                if not answered:
                    fields = session.ask_space(name, None, Withdraw(name))[1]
                if fields is not None:
                    return _values(fields)
            except BaseException:  # It is Ctrl-C, or a value that cannot be loaded here.
                if fields is None:
                    fields = session.ask_space(name, WITHDRAW_SECONDS, Withdraw(name))[1]
                if fields is not None and take and owner is None:
                    session.send(Put(self.name, [fields]))
                raise
            if not answered:
                raise TimeoutError(f"No tuple in {self.name!r} matched {template} in {timeout} s.")
            if transaction:
                raise _rolled_back()
            time.sleep(0.1)  # The master had given this client up, so it must ask again.


def space(name: str = "default") -> Space:
    """Return one of the farm's tuple spaces, inside a task.

    All that the task takes and writes is one transaction, which commits when the task succeeds.
    """
    return Space(running_call("fsdispatch.space").worker.session, name, in_task=True)


def _rolled_back() -> TransactionError:
    return TransactionError(
        "The transaction was rolled back, because this process was out of touch with the farm "
        "for a whole lease. Its takes are back in the space. Try it again."
    )


def _type_name(kind: type) -> str:
    if name := name_of(kind):
        return f"fsdispatch.{name}"
    return (
        kind.__qualname__
        if kind.__module__ == "builtins"
        else f"{kind.__module__}.{kind.__qualname__}"
    )


def _plain_type(kind: type) -> type:
    """Return Python's type for one of numpy's scalar types. Any other type stands for itself."""
    numpy = sys.modules.get("numpy")
    if numpy is None or kind in (numpy.timedelta64, numpy.longdouble):  # They would lose meaning.
        return kind
    plain = (it for name, it in _NUMPY_KINDS.items() if issubclass(kind, getattr(numpy, name)))
    return next(plain, kind)


def _as_literal(value: Any, depth: int = 0) -> Any:
    """Replace numpy's scalars with Python's. Raise ValueError if the value is no literal."""
    kind = type(value)
    if kind in _SCALARS or (kind is float and math.isfinite(value)):
        return value
    if kind in (tuple, list) and len(value) < _LITERAL_ITEMS and depth < _LITERAL_DEPTH:
        return kind([_as_literal(each, depth + 1) for each in value])
    if _plain_type(kind) is not kind:
        return _as_literal(value.item())
    raise ValueError


def _field(value: object) -> tuple[str, str]:
    """Encode a value. Only a literal ensures that equal values give equal text."""
    kind = _type_name(_plain_type(type(value)))
    with suppress(ValueError):  # An int that is too long to print raises it too.
        return kind, LITERAL + repr(_as_literal(value))
    return kind, PICKLED + b64encode(pickle_result(value)).decode()


def _pattern(template: tuple[object, ...]) -> Pattern:
    pattern: Pattern = []
    for value in template:
        if value is ... or value is object:
            pattern.append((None, None))
        elif isinstance(value, type):
            pattern.append((_type_name(_plain_type(value)), None))
        elif (field := _field(value))[1].startswith(LITERAL):
            pattern.append(field)
        else:
            raise TypeError(
                f"A template cannot match a {field[0]} by its value. Use the type as a wildcard, "
                "and match on numbers, strings, bytes, or short tuples and lists of those."
            )
    return pattern


def _values(fields: Fields) -> tuple[Any, ...]:
    return tuple(
        ast.literal_eval(text[1:]) if text.startswith(LITERAL) else unpickle(b64decode(text[1:]))
        for _, text in fields
    )
