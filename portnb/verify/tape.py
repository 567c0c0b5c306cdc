"""What the outside gave to the real step, and the taps that record it and give it again to the copies."""

from __future__ import annotations

import contextlib
import itertools
import re
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

from portnb.live import objects
from portnb.runtime import instrumentable
from portnb.runtime.taps import Tap
from portnb.verify import copies, kinds
from portnb.verify.copies import Frozen
from portnb.verify.errors import Unverifiable

_MOST_ANSWERS = 20_000
_MOST_LATE = 32  # answers after the step's end
_MOST_REUSED = 1000  # answers given again, which ends a loop that waits for another
_CONSUMERS = (enumerate, zip, map, filter, list, tuple, set, dict, sorted, sum, min, max, any, all, deque)
_FUNCTIONS = (FunctionType, MethodType)
# These are not recorded, since they would find the recorder's frame in place of the user's.
_SEES_ITS_CALLER = re.compile(
    r"print|exec|breakpoint|(sys|inspect|traceback|warnings|logging|i?pdb)\..*|.*\.(query|eval|set_trace)"
    r"|\w*Logger\w*\.(debug|info|warning|error|exception|critical|log)"
)
_CHANGES = re.compile(
    r"append\w*|extend\w*|insert|pop\w*|remove|clear|update|setdefault|add|discard|sort|reverse|fill|put"
    r"|__(set|del)\w+__"
)


@dataclass
class _Answer:
    value: Frozen | None = None
    error: type[BaseException] | None = None
    computed: bool = False  # it came from the step's tensors, so it has to be worked out again


class Tape:
    """Answers by the name of what was called, and items by the id of what gave them."""

    def __init__(self, shared: Iterable[Any]):
        self.answers: dict[str | int, list[_Answer]] = defaultdict(list)
        self.real: dict[int, Any] = {}  # what the copies share with the user's own objects
        self.sources: dict[int, int] = {}  # for an iterator that the step made, the iterable
        self.share(shared)

    def share(self, shared: Iterable[Any]) -> None:
        for value in shared:
            parts = kinds.inside([value]) if kinds.is_outside(value) else [value]
            self.real |= {id(part): part for part in parts}

    def key(self, source: Any) -> int:
        return self.sources.get(id(source), id(source))

    def feeds(self, value: Any) -> bool:
        """Whether the items of a value have to be recorded."""
        if kinds.is_stream(value) and id(value) in self.real:
            return True
        return kinds.is_outside(value) and (
            hasattr(type(value), "__iter__") or hasattr(type(value), "__len__")
        )

    def is_outside(self, callee: Any) -> bool:
        owner = kinds.owner_of(callee)
        if owner is not None and id(owner) in self.real:
            name = kinds.name_of(callee).rpartition(".")[2]
            if kinds.is_stream(owner) or _CHANGES.fullmatch(name):
                return True
        return kinds.calls_outside(callee)


def _consumes(callee: Any) -> bool:
    return any(callee is known for known in _CONSUMERS) or (
        type(callee) is type and callee.__module__ == itertools.__name__
    )


class Recorder(Tap):
    """`is_heard` is false in other threads, and while portnb itself runs the user's code."""

    def __init__(self, tape: Tape, is_heard: Callable[[], bool]):
        self._tape, self._is_heard = tape, is_heard
        self._room, self._outside, self._ended = _MOST_ANSWERS, False, False

    def wind_down(self) -> None:
        """The step has ended, but a fix may have moved some of its calls to just after it."""
        self._room, self._ended = min(self._room, _MOST_LATE), True

    def stop(self) -> None:
        self._tape, self._room = Tape(()), 0

    def _is_on(self) -> bool:
        return self._room > 0 and not self._outside and self._is_heard() and not instrumentable.is_tracing()

    def call(self, callee: Any) -> Any:
        with contextlib.suppress(Exception):  # the real step goes on whatever happens here
            if self._is_on():
                if callee is next or callee is iter:
                    return callee if self._ended else self._next if callee is next else self._iter
                if _consumes(callee):
                    return partial(self._consume, callee)
                if self._tape.is_outside(inner := kinds.unwrapped(callee)):
                    name = kinds.name_of(inner)
                    return callee if _SEES_ITS_CALLER.fullmatch(name) else partial(self._ask, name, callee)
        return callee

    def items(self, iterable: Any) -> Any:
        if self._is_on() and not self._ended and self._tape.feeds(iterable):
            self._tape.real[id(iterable)] = iterable
            with self._unrecorded():
                return _Recorded(partial(self._ask, self._tape.key(iterable), next), iter(iterable))
        return iterable

    def _consume(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        if args and callee in (map, filter):
            args = (args[0] and self.call(args[0]), *args[1:])
        return callee(*(args if callee is dict else map(self.items, args)), **kwargs)

    def _iter(self, iterable: Any, *sentinel: Any) -> Any:
        if sentinel or not self._tape.feeds(iterable):
            return iter(iterable, *sentinel)
        with self._unrecorded():
            iterator = iter(iterable)
        self._tape.real |= {id(iterable): iterable, id(iterator): iterator}
        self._tape.sources.setdefault(id(iterator), id(iterable))
        return iterator

    def _next(self, iterator: Any, *default: Any) -> Any:
        if id(iterator) not in self._tape.real:
            return next(iterator, *default)
        try:
            return self._ask(self._tape.key(iterator), next, iterator)
        except StopIteration:
            if default:
                return default[0]
            raise

    def _ask(self, key: str | int, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_on():
            return callee(*args, **kwargs)
        self._room -= 1
        self._tape.answers[key].append(answer := _Answer())
        try:
            with self._unrecorded():
                result = callee(*args, **kwargs)
        except Exception as error:
            answer.error = type(error)
            raise
        with (
            contextlib.suppress(Exception),
            instrumentable.unrecorded(),
        ):  # it is then missing when it is replayed
            if callee is not next and kinds.holds_tensors(result) and not kinds.is_outside(result):
                is_plain = kinds.owner_of(kinds.unwrapped(callee)) is None
                learns = any(tensor.requires_grad for tensor in objects.tensors_in(result))
                answer.computed = learns or (is_plain and kinds.holds_tensors([args, kwargs]))
            if not answer.computed:
                (frozen := Frozen()).add(result)
                answer.value, frozen.attached = frozen.close(), []
                self._tape.share(frozen.shared)
        return result

    @contextlib.contextmanager
    def _unrecorded(self) -> Iterator[None]:
        """What the outside has the user's code do, as a loader does with a data set, is not replayed."""
        was, self._outside = self._outside, True
        try:
            yield
        finally:
            self._outside = was


class _Recorded:
    def __init__(self, read: Callable[[Any], Any], iterator: Any):
        self._read, self._iterator = read, iterator

    def __iter__(self) -> _Recorded:
        return self

    def __next__(self) -> Any:
        return self._read(self._iterator)


class Player(Tap):
    """Keeps a run on copies away from the outside. `prepare` is shown each function before it is called."""

    def __init__(self, tape: Tape, on_cpu: bool, prepare: Callable[[Any], None]):
        self.tape, self.on_cpu, self._prepare = tape, on_cpu, prepare
        self.given: list[tuple[str, Any]] = []  # the arguments of the calls whose answers were replayed
        self.replayed: dict[str, None] = {}
        self.failure: Unverifiable | None = None  # kept, since the user's code may catch it
        self._places: Counter[str | int] = Counter()
        self._reused = 0
        real = (t for t in threading.enumerate() if type(t).__name__ != "_DummyThread")
        self._others = {thread.ident for thread in real} - {threading.get_ident()}

    def stand_in(self, value: Any) -> Any:
        """What the copies hold in place of an object that was not copied."""
        if value is copies.OUTPUT:
            return _Unknown(self, "open")
        if kinds.is_stream(value):
            return _Replayed(self, value)
        if copies.is_large(value) and not objects.is_tensor(value):
            value = value.view()
            value.flags.writeable = False
        return value

    def call(self, callee: Any) -> Any:
        if threading.get_ident() in self._others:
            return callee
        inner = kinds.unwrapped(callee)
        if callee is iter or callee is next or _consumes(callee):
            return partial(self._consume, callee)
        if callee is setattr or callee is delattr:
            return lambda owner, *rest: callee(self.target(owner), *rest)
        if type(inner) is _Unknown or (
            type(inner) in _FUNCTIONS and str(inner.__module__).startswith(__package__)
        ):
            return callee
        if self.tape.is_outside(inner):
            return partial(self._answer, kinds.name_of(inner), callee)
        try:
            self._prepare(inner)
        except Unverifiable as reason:
            self._fail(str(reason))
        return callee

    def items(self, iterable: Any) -> Any:
        if threading.get_ident() in self._others or type(iterable) in (_Replayed, _Unknown):
            return iterable
        return _Replayed(self, iterable) if self.tape.feeds(iterable) else iterable

    def within(self, manager: Any) -> Any:
        if threading.get_ident() in self._others or not kinds.is_outside(manager):
            return manager
        return contextlib.nullcontext(manager)

    def target(self, owner: Any) -> Any:
        if threading.get_ident() in self._others:
            return owner
        frozen = objects.is_instance(owner, "numpy.ndarray") and not owner.flags.writeable
        library = type(owner) is ModuleType and not kinds.is_users(owner)
        if frozen or library or (id(owner) in self.tape.real and not kinds.is_users(owner)):
            return _Unchanged(owner)
        return _Unchanged(owner) if type(owner) is not ModuleType and kinds.is_outside(owner) else owner

    def _consume(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        if args and callee in (map, filter):
            args = (args[0] and self.call(args[0]), *args[1:])
        if callee is next:
            return next(self.items(args[0]), *args[1:])
        return callee(*(args if callee is dict else map(self.items, args)), **kwargs)

    def _answer(self, name: str, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        answers, place = self.tape.answers.get(name, []), self._places[name]
        if not answers:
            return _Unknown(self, name)
        self._places[name] += 1
        self._reused += place >= len(answers)  # other random numbers may lead the copies another way
        if self._reused > _MOST_REUSED:
            self._fail(f"the step calls `{name}` more often than the real one did")
        answer = answers[min(place, len(answers) - 1)]
        if answer.computed and kinds.owner_of(kinds.unwrapped(callee)) is None:
            return callee(*args, **kwargs)
        result = self._thaw(answer, name)
        if result is not None or kinds.holds_tensors([args, kwargs]):
            self.replayed[name] = None
        if result is not None:
            self.given += [(name, _kept(value)) for value in (*args, *kwargs.values())]
        return result

    def next_item(self, source: Any) -> Any:
        key = self.tape.key(source)
        answers, place = self.tape.answers.get(key, []), self._places[key]
        name = f"next({type(source).__name__})"
        if place >= len(answers):
            self._fail(f"the step needs an item from `{name}` that the real one did not read")
        self._places[key] += 1
        self.replayed[name] = None
        return self._thaw(answers[place], name)

    def _thaw(self, answer: _Answer, name: str) -> Any:
        if answer.error:
            raise answer.error.__new__(answer.error)
        if answer.value is None:
            self._fail(f"running the step again would repeat `{name}`")
        return answer.value.thaw(self.on_cpu, self.stand_in)[0]

    def _fail(self, reason: str) -> NoReturn:
        self.failure = self.failure or Unverifiable(reason)
        raise self.failure


def _kept(value: Any) -> Any:
    if objects.is_tensor(value):
        return value.detach().clone()
    return (
        value.copy() if objects.is_instance(value, "numpy.ndarray") and not copies.is_large(value) else value
    )


class _Replayed:
    """Stands in for a stream. Its other methods, such as a file's, are replayed by their names."""

    def __init__(self, player: Player, source: Any):
        self._player, self._source = player, source

    def __iter__(self) -> _Replayed:
        return self

    def __next__(self) -> Any:
        return self._player.next_item(self._source)

    def __len__(self) -> int:
        return len(self._source)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)


class _Unknown:
    """The answer to a call that the real step did not make. It can be passed on, but not used."""

    def __init__(self, player: Player, name: str):
        self._used = partial(
            player._fail, f"the step needs `{name}`, whose answer in the real step is not known"
        )

    def __getattr__(self, name: str) -> _Unknown:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> _Unknown:
        return self

    def __format__(self, specification: str) -> str:
        return "?"

    def __add__(self, other: Any) -> _Unknown:
        """A running total may take it in, but no tensor."""
        if type(other) not in (int, float, _Unknown):
            self._used()
        return self

    def __bool__(self, *others: Any) -> NoReturn:
        self._used()
        raise AssertionError

    __iter__ = __getitem__ = __len__ = __float__ = __index__ = __eq__ = __lt__ = __gt__ = __bool__
    __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __add__
    __hash__ = object.__hash__


class _Unchanged:
    """Stands in for one of the user's real objects where it would be assigned to."""

    def __init__(self, owner: Any):
        object.__setattr__(self, "_owner", owner)

    def __getattr__(self, name: str) -> Any:
        return _private(getattr(self._owner, name))

    def __getitem__(self, key: Any) -> Any:
        return _private(self._owner[key])

    def __setitem__(self, *ignored: Any) -> None:
        pass

    __setattr__ = __delattr__ = __delitem__ = __setitem__


def _private(value: Any) -> Any:
    """`+=` changes in place what it has read."""
    if objects.is_tensor(value):
        return value.clone()
    changes = objects.is_instance(value, "numpy.ndarray", "pandas.Series", "pandas.DataFrame")
    return value.copy() if changes or isinstance(value, kinds.CONTAINERS) else value
