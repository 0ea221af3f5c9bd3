"""A tuple space, after Linda. The ledger holds it, so it lasts as long as the farm."""

import ast
import math
import sys
import threading
import time
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

from fsdispatch.calls.encoding import pickle_result
from fsdispatch.calls.errors import TransactionError
from fsdispatch.calls.pickle_refs import unpickle
from fsdispatch.calls.shared_session import countdown
from fsdispatch.calls.task import Call, space
from fsdispatch.core.messages import Fields, Pattern, Put, Request, Seek, Settle, Withdraw
from fsdispatch.core.spaces import LITERAL, PICKLED, matches
from fsdispatch.share.session import Session
from fsdispatch.stored_names import name_of

MAX_TUPLE_BYTES = 1 << 20
WITHDRAW_SECONDS = 5.0
_LITERAL_DEPTH = 20
_LITERAL_ITEMS = 100
_SCALARS = (type(None), bool, int, str, bytes)
_NUMPY_KINDS = {"bool_": bool, "integer": int, "floating": float, "str_": str, "bytes_": bytes}


class SpaceLink(threading.local):
    """A process's way to the farm's spaces, with each thread's open transaction."""

    _names = count()

    def __init__(self, session: Session, running_call: Callable[[], Call] | None = None) -> None:
        self.session = session
        self.running_call = running_call
        self.transaction: str | None = None

    def new_name(self) -> str:
        return f"{self.session.feed.name}-{next(self._names)}"

    def catch_up(self) -> None:
        """Wait until this process's state shows all that anyone had written by now."""
        self.session.await_answer(self.session.send(Withdraw("")))

    def sizes(self) -> dict[str, int]:
        self.catch_up()
        with self.session.changed:
            return {name: len(it.tuples) for name, it in self.session.state.spaces.named.items()}

    def ask(
        self, name: str, timeout: float | None, *requests: Request
    ) -> tuple[bool, Fields | None]:
        """Whether the answer came in time, and what it was."""
        session = self.session
        if requests:
            session.send(*requests)
        with session.changed:
            answered = session.wait_until(lambda: name in session.answers, timeout)
            return answered, session.answers.pop(name) if answered else None


class Space:
    """Tuples of any picklable values, found by template.

    In a template, a type matches any value of exactly that type, `...` matches anything, and
    any other value matches an equal one of the same type. numpy's numbers, booleans and strings
    count as Python's.
    """

    def __init__(self, link: Callable[[], SpaceLink], name: str) -> None:
        if not (isinstance(name, str) and name and name.isprintable()):
            raise ValueError(f"A tuple space's name must be printable text, not {name!r}.")
        self.name = name
        self._link = link

    def __reduce__(self) -> tuple[Any, ...]:
        return space, (self.name,)

    def out(self, *values: object) -> None:
        """Write a tuple. In a task or a transaction, it appears only when that commits."""
        link, fields = self._link(), [_field(value) for value in values]
        if sum(len(text) for _, text in fields) > MAX_TUPLE_BYTES:
            raise ValueError("A tuple may take 1 MB. Put larger data in a file, and name that.")
        if link.running_call and not link.transaction:
            link.running_call().put(self.name, fields)
            return
        serial = link.session.send(Put(self.name, [fields], link.transaction))
        if not link.transaction:
            link.session.await_answer(serial)

    def take(self, *template: object, timeout: float | None = None) -> tuple[Any, ...]:
        """Remove the oldest match, waiting for one. No one else gets it. Raises TimeoutError."""
        return self._seek(template, timeout, take=True)

    def read(self, *template: object, timeout: float | None = None) -> tuple[Any, ...]:
        """Like `take`, but the tuple stays."""
        return self._seek(template, timeout, take=False)

    def browse(self, *template: object) -> list[tuple[Any, ...]]:
        """The matching tuples, oldest first. With no template, all of them."""
        session, pattern = self._link().session, _pattern(template)
        self._link().catch_up()
        with session.changed:
            known = session.state.spaces.named.get(self.name)
            found = list(known.tuples.values()) if known else []
        return [_values(fields) for fields in found if not template or matches(pattern, fields)]

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """This thread's takes and writes, in any space, count only if the block ends normally."""
        link = self._link()
        if link.transaction:
            yield
            return
        name = link.transaction = link.new_name()
        try:
            yield
        except BaseException:
            link.session.send(Settle(name, commit=False))
            raise
        finally:
            link.transaction = None
        if link.ask(name, None, Settle(name, commit=True))[1] is None:
            raise _rolled_back()

    def _seek(
        self, template: tuple[object, ...], timeout: float | None, *, take: bool
    ) -> tuple[Any, ...]:
        link, pattern = self._link(), _pattern(template)
        owner = link.transaction or (link.running_call().attempt if link.running_call else None)
        seconds_left = countdown(timeout)
        while True:
            name = link.new_name()
            seek, fields = Seek(name, self.name, pattern, take, owner), None
            try:
                answered, fields = link.ask(name, seconds_left(), seek)
                if not answered:
                    fields = link.ask(name, None, Withdraw(name))[1]
                if fields is not None:
                    return _values(fields)
            except BaseException:  # Ctrl-C, or a value that cannot be loaded here.
                if fields is None:
                    fields = link.ask(name, WITHDRAW_SECONDS, Withdraw(name))[1]
                if fields is not None and take and owner is None:
                    link.session.send(Put(self.name, [fields]))
                raise
            if not answered:
                raise TimeoutError(f"No tuple in {self.name!r} matched {template} in {timeout} s.")
            if link.transaction:
                raise _rolled_back()
            time.sleep(0.1)  # The master had given this client up. Ask again.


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
    """Python's type for one of numpy's scalar types. Any other type stands for itself."""
    numpy = sys.modules.get("numpy")
    if numpy is None or kind in (numpy.timedelta64, numpy.longdouble):  # They would lose meaning.
        return kind
    plain = (it for name, it in _NUMPY_KINDS.items() if issubclass(kind, getattr(numpy, name)))
    return next(plain, kind)


def _as_literal(value: Any, depth: int = 0) -> Any:
    """The value with Python's scalars for numpy's. Raises ValueError if it is no literal."""
    kind = type(value)
    if kind in _SCALARS or (kind is float and math.isfinite(value)):
        return value
    if kind in (tuple, list) and len(value) < _LITERAL_ITEMS and depth < _LITERAL_DEPTH:
        return kind([_as_literal(each, depth + 1) for each in value])
    if _plain_type(kind) is not kind:
        return _as_literal(value.item())
    raise ValueError


def _field(value: object) -> tuple[str, str]:
    """Equal values must give equal text, which a literal ensures and a pickle only tends to."""
    kind = _type_name(_plain_type(type(value)))
    with suppress(ValueError):  # Also for an int that is too long to print.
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
