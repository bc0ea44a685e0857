"""In a replica, a stand-in replaces what a snapshot has withheld, and abandons the pass that reaches for it."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

from .._errors import CannotSplit, Lesson

EVERYTHING = "*"
"""As the name of a place, this stands for all of them."""

_OPERATORS = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and xor or"
_PROTOCOLS = (
    "bool len iter next reversed contains getitem setitem delitem call enter exit hash eq ne lt le gt ge repr str "
    "format bytes int float complex index round neg pos abs invert dir sizeof setattr delattr fspath"
)


class Placeholder(NamedTuple):
    """This is what travels in place of a withheld value."""

    place: str
    """The name under which `Cargo` knows where the value is."""


class Tripwire:
    """A tripwire makes one replica's stand-ins, and remembers the first that is touched."""

    def __init__(self) -> None:
        self.has_stand_ins = self.is_armed = False
        self._touched: str | None = None

    def stand_in(self, place: str) -> Any:
        self.has_stand_ins = True
        stand_in = StandIn()
        object.__setattr__(stand_in, "origin", (self, place))
        return stand_in

    def guard_names(self, objects: Iterable[Any]) -> None:
        """Make it a touch even to look a stand-in up by its name, since `type()` and `is` ask an object nothing."""
        for obj in objects if self.has_stand_ins else ():
            for entries in (obj, getattr(obj, "__dict__", None)):
                if isinstance(entries, dict) and StandIn in map(type, dict.values(entries)):
                    base: Any = OrderedDict if isinstance(entries, OrderedDict) else dict
                    items = list(base.items(entries))
                    base.clear(entries)
                    for name, it in items:
                        base.__setitem__(entries, _Name.of(name, it) if type(it) is StandIn else name, it)

    def trip(self, place: str) -> NoReturn:
        self._touched = self._touched or place
        raise CannotSplit(
            "forward() reads more of the model's large attributes than the replicas have been sent",
            "They are sent with the next call.",
            lesson=Lesson(read_place=self._touched, needs_snapshot=True),
        ) from None

    @contextmanager
    def armed(self) -> Iterator[None]:
        """Surround the user's code. A touch is raised again at the end, whatever that code has made of the error."""
        self.is_armed = True
        try:
            yield
        except Exception:
            if self._touched is None:
                raise
        finally:
            self.is_armed = False
        if self._touched is not None:
            self.trip(self._touched)


def _origin(stand_in: "StandIn") -> tuple[Tripwire, str]:
    origin: tuple[Tripwire, str] = object.__getattribute__(stand_in, "origin")
    return origin


class StandIn:
    """Any use of this trips its wire. Between passes it is an ordinary object, for tools that inspect all there are."""

    __slots__ = ("origin",)

    def __getattribute__(self, name: str) -> Any:
        wire, place = _origin(self)
        return wire.trip(place) if wire.is_armed else object.__getattribute__(self, name)


def _tripping(name: str) -> Any:
    def method(self: StandIn, *args: Any, **kwargs: Any) -> Any:
        wire, place = _origin(self)
        is_harmless = not wire.is_armed and name in vars(object)
        return getattr(object, name)(self, *args, **kwargs) if is_harmless else wire.trip(place)

    return method


for _name in (*_PROTOCOLS.split(), *(side + it for it in _OPERATORS.split() for side in ("", "r"))):
    setattr(StandIn, f"__{_name}__", _tripping(f"__{_name}__"))


class _Name(str):
    """This is the key of a stand-in. A dict compares it with the name that is looked up, unless that is this object."""

    origin: tuple[Tripwire, str]

    @classmethod
    def of(cls, name: str, stand_in: StandIn) -> "_Name":
        key = cls(name)
        key.origin = _origin(stand_in)
        return key

    def __eq__(self, other: object) -> bool:
        wire, place = self.origin
        if (is_equal := str.__eq__(self, other)) is True and wire.is_armed:
            wire.trip(place)
        return is_equal

    __hash__ = str.__hash__

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return str, (str(self),)
