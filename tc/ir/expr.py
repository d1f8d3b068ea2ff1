"""Scalar expressions, as shared graphs.

Symbols (`Var`, `Tensor`, `Site`) have identity, so renaming cannot capture. Every other node is interned: equal
expressions are one object, and `is`, `==` and hashing cost the same however deep they are. Make nodes with
`tc.ir.build`, which folds and normalises, and traverse them with `tc.ir.walk`, which does not recurse. Those two
remember a node's linear form, variables and loads on the node.

Types are explicit. The operands of an `Op` have one type of 32 bits or more, or `bool`; narrower types appear only
in a `Const`, `Var`, `Load`, `Cast` or `Select`. Indices and subscripts are `int64`, and the printers use 32 bits
wherever `bounds` shows that to be enough.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from tc.diagnostics import Origin
from tc.ir import intervals
from tc.ir.dtypes import BOOL, F32, I64, DType

COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
PREDICATES = COMPARISONS | {"not", "isnan", "isinf"}


_serials = itertools.count()
_interned: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()


def _key(part: Any) -> Any:
    kind = type(part)
    if kind is tuple:
        return tuple([getattr(item, "serial", item) for item in part])
    if kind is float:
        return part.hex()  # keeps -0.0 apart from 0.0, and NaN equal to itself
    # A node's serial, not the node: freeing a long chain must not recurse through the table's callbacks.
    return getattr(part, "serial", part)


class _Interning(type):
    """An interned node takes positional arguments."""

    def __call__(cls, *args: Any, **named: Any) -> Any:
        if not cls.interned:  # type: ignore[attr-defined]
            return super().__call__(*args, **named)
        assert not named
        key = (cls, *map(_key, args))
        return _interned.get(key) or _interned.setdefault(key, super().__call__(*args))


class Expr(metaclass=_Interning):
    interned: ClassVar[bool] = True
    dtype: DType
    serial: int  # order of creation
    bounds: tuple[int, int]  # inclusive; means nothing for a float
    wraps: bool  # this node's own integer arithmetic may overflow its type
    checked: bool  # it holds a `Check`, and so may not be dropped

    @property
    def children(self) -> tuple[Expr, ...]:
        return ()

    def rebuilt(self, children: Sequence[Expr]) -> Expr:
        """The same node over other children, unfolded; `build.remake` folds."""
        return self

    def _settle(self, dtype: DType, bounds: tuple[int, int] | None = None) -> None:
        limits = dtype.limits
        wraps = bounds is not None and (bounds[0] < limits[0] or bounds[1] > limits[1]) and not dtype.is_float
        bounds = limits if bounds is None or wraps else bounds
        checked = type(self) is Check or True in [child.checked for child in self.children]
        vars(self).update(dtype=dtype, serial=next(_serials), bounds=bounds, wraps=wraps, checked=checked)


@dataclass(frozen=True, eq=False)
class Tensor:
    """One value, written once. Every axis starts at 0."""

    name: str
    dtype: DType
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.bytes


@dataclass(frozen=True, eq=False)
class Var(Expr):
    """An index, a loop variable or a scalar parameter. `within` promises `lo <= value < hi`, and folding trusts it."""

    interned: ClassVar[bool] = False
    name: str
    dtype: DType = field(default=I64)
    within: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        lo, hi = self.within or (0, 0)
        self._settle(self.dtype, self.within and (lo, max(lo, hi - 1)))

    @property
    def extent(self) -> int:
        """The length of an axis that starts at 0."""
        assert self.within is not None
        return self.within[1]


def axis(name: str, extent: int) -> Var:
    return Var(name, I64, (0, extent))


def axes_for(shape: Sequence[int]) -> tuple[Var, ...]:
    """New axes, named as an author would: i, j, k."""
    return tuple(axis("ijklmnpq"[n] if n < 8 else f"i{n}", length) for n, length in enumerate(shape))


def numbered_axes(shape: Sequence[int]) -> tuple[Var, ...]:
    """New axes, for a statement that no author wrote: i0, i1, i2."""
    return tuple(axis(f"i{n}", length) for n, length in enumerate(shape))


def extents(axes: Iterable[Var]) -> tuple[int, ...]:
    return tuple(a.extent for a in axes)


def extent(axes: Iterable[Var]) -> int:
    """The number of points of the axes together."""
    return math.prod(extents(axes))


@dataclass(frozen=True, eq=False)
class Const(Expr):
    value: int | float  # already rounded or wrapped to its type
    dtype: DType

    def __post_init__(self) -> None:
        self._settle(self.dtype, None if self.dtype.is_float else (int(self.value), int(self.value)))


@dataclass(frozen=True, eq=False)
class Op(Expr):
    """An operator or built-in with the language's meaning. None can trap, so any may be evaluated speculatively.

    `name` is one of `words.MATH`, or: add sub mul div mod neg min max abs (any number; integer `div` rounds down);
    and or xor (integers or bools, both sides evaluated); invert shl shr popcount (integers; a shift's count has
    its own type, and `popcount` gives the operand's type); lt le eq ne not isnan isinf (give `bool`); detach;
    uniform (a seed and any number of coordinates, all `int64`; gives `float`); real imag (of a
    complex load or scalar); complex (of two parts).
    """

    name: str
    args: tuple[Expr, ...]

    def __post_init__(self) -> None:
        dtype = BOOL if self.name in PREDICATES else F32 if self.name == "uniform" else self.args[0].dtype
        dtype = dtype.complex if self.name == "complex" else dtype.real
        floating = self.args[0].dtype.is_float
        self._settle(dtype, None if floating else intervals.of(self.name, [a.bounds for a in self.args]))

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.args

    def rebuilt(self, children: Sequence[Expr]) -> Expr:
        return Op(self.name, tuple(children))


@dataclass(frozen=True, eq=False)
class Cast(Expr):
    """Rounds to nearest, wraps between integers, truncates and saturates from float to integer; `!= 0` to `bool`."""

    value: Expr
    dtype: DType

    def __post_init__(self) -> None:
        self._settle(self.dtype, None if self.value.dtype.is_float else self.value.bounds)

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.value,)

    def rebuilt(self, children: Sequence[Expr]) -> Expr:
        return Cast(children[0], self.dtype)


@dataclass(frozen=True, eq=False)
class Select(Expr):
    """Evaluates only the side that it takes. `a && b` is `a ? b : false`, and `a || b` is `a ? true : b`."""

    condition: Expr
    then: Expr
    otherwise: Expr

    def __post_init__(self) -> None:
        ends = (*self.then.bounds, *self.otherwise.bounds)
        self._settle(self.then.dtype, (min(ends), max(ends)))

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.condition, self.then, self.otherwise

    def rebuilt(self, children: Sequence[Expr]) -> Expr:
        return Select(*children)


@dataclass(frozen=True, eq=False)
class Load(Expr):
    """In bounds wherever it is evaluated: that was proved, or it lies under a `Check`."""

    tensor: Tensor
    subscripts: tuple[Expr, ...]

    def __post_init__(self) -> None:
        self._settle(self.tensor.dtype)

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.subscripts

    def rebuilt(self, children: Sequence[Expr]) -> Expr:
        return Load(self.tensor, tuple(children))


@dataclass(frozen=True, eq=False)
class Site:
    """A subscript that is checked at run time."""

    origin: Origin  # its span is the subscript
    tensor: str
    axis: int
    start: int = 0  # the author's coordinate of element 0

    def message(self, extent: int) -> tuple[str, str]:
        """The text before the offending coordinate, and the text after it."""
        before = f"{self.origin.span}: subscript is "
        covers = f", but axis {self.axis} of {self.tensor} covers {self.start}:{self.start + extent}"
        return before, self.origin.describe(f"subscript is {covers}").removeprefix(before)


@dataclass(frozen=True, eq=False)
class Check(Expr):
    """Whether `0 <= value < extent`. Where it is evaluated and false, the call ends in `BoundsError`.

    A checked read is `Select(Check(...), Load(...), 0)`; a checked write has the check in its predicate.
    """

    value: Expr
    extent: int
    site: Site

    def __post_init__(self) -> None:
        self._settle(BOOL)

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.value,)

    def rebuilt(self, children: Sequence[Expr]) -> Expr:
        return Check(children[0], self.extent, self.site)
