"""What expressions evaluate to while a def is checked: IR, with what the language needs to know about it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from tc.diagnostics import Span
from tc.ir import build, walk
from tc.ir.dtypes import BOOL, F32, F64, I64, DType
from tc.ir.expr import Expr, Tensor, Var, axes_for
from tc.sema import types

_NONE: frozenset[str] = frozenset()
MOST_BITS = 1000  # of a size expression; a double holds no more
_HUGE = 1 << 62  # stands for any greater constant in a subscript or a bound, where it can only be out of range


@dataclass(frozen=True)
class Uses:
    """What an expression is built from, as written: folding does not change it."""

    indices: frozenset[str] = _NONE
    tested: frozenset[str] = _NONE  # the indices that appear outside any subscript
    launch: frozenset[str] = _NONE  # the integer parameters whose values are not known
    loops: frozenset[str] = _NONE
    opaque: bool = False  # more than integer arithmetic: it has a float, or reads data
    reads: bool = False  # a tensor, or a scalar that is not a size
    shifted: bool = False  # it adds a scalar parameter or a loop variable
    curved: bool = False  # it is not affine in its indices

    def __or__(self, other: Uses) -> Uses:
        if other is NOTHING or self is NOTHING:
            return self if other is NOTHING else other
        return Uses(
            self.indices | other.indices,
            self.tested | other.tested,
            self.launch | other.launch,
            self.loops | other.loops,
            self.opaque or other.opaque,
            self.reads or other.reads,
            self.shifted or other.shifted,
            self.curved or other.curved,
        )

    def bent(self) -> Uses:
        """The uses after an operation that is not affine."""
        return replace(self, curved=True) if self.indices else self

    @property
    def is_size(self) -> bool:
        return not self.indices and not self.opaque

    @property
    def is_affine(self) -> bool:
        return not self.opaque and not self.curved


NOTHING = Uses()
FLOAT = Uses(opaque=True)
DATA = Uses(opaque=True, reads=True)


def union(parts: Iterable[Uses]) -> Uses:
    total = NOTHING
    for part in parts:
        total |= part
    return total


@dataclass(frozen=True)
class Scalar:
    expr: Expr  # of `dtype`, or of `dtype.wide` if it is the result of arithmetic
    dtype: DType
    uses: Uses = NOTHING
    double: Expr | None = None  # for a float with no width of its own: `expr` is in float, and this in double
    exact: Expr | None = None  # the same integer arithmetic in int64, as a subscript or a bound does it
    constant: int | None = None  # the unbounded value of a size expression, if it is known
    adapts: bool = False  # takes the type of a uint32 or uint64 that it meets and fits
    quotient: Span | None = None  # an integer division that it comes from, with no cast since
    wrapped: Span | None = None  # index arithmetic that it comes from, which certainly overflows
    rounded: Span | None = None  # the name of a tensor that it comes from, where a float with no width lost digits

    @classmethod
    def integer(cls, value: int, dtype: DType | None = None, uses: Uses = NOTHING) -> Scalar:
        """A literal or a size, unless it is given a type."""
        given = dtype or types.natural(value, value)
        exact = build.const(value if I64.holds(value, value) else _HUGE if value > 0 else -_HUGE)
        return cls(build.const(value, given), given, uses, None, exact, value, dtype is None)

    @classmethod
    def literal(cls, value: bool | int | float | complex, loose: DType) -> Scalar:
        if isinstance(value, complex):
            single, double = (build.paired(build.const(value.real, t), build.const(value.imag, t)) for t in (F32, F64))
            return cls(single, loose.complex, FLOAT, double)
        if isinstance(value, float):
            return cls(build.const(value, F32), loose, FLOAT, build.const(value, F64))
        return cls.integer(int(value), BOOL if isinstance(value, bool) else None)

    @property
    def is_loose(self) -> bool:
        return self.double is not None

    @property
    def index(self) -> Expr:
        """The value as an int64 that does not overflow."""
        return self.exact or build.cast(self.expr, I64)

    def fits(self, dtype: DType) -> bool:
        least, most = self.index.bounds if self.constant is None else (self.constant, self.constant)
        return dtype.holds(least, most)

    def to(self, dtype: DType) -> Expr:
        """The value, converted to `dtype`."""
        if self.double is not None:
            precise = dtype.real is F64 or (not dtype.is_float and self.dtype is F64)
            return build.cast(self.double if precise else self.expr, dtype)
        if self.uses.is_size and self.dtype.is_signed and (dtype.is_float or dtype.bits > self.dtype.wide.bits):
            # A size expression is not first wrapped to its own type.
            return build.cast(self.index, dtype) if self.constant is None else build.const(self.constant, dtype)
        return build.cast(self.expr, dtype)


class Tie:
    """An axis, as far as labels care. Tied axes have one `root`."""

    def __init__(self) -> None:
        self._parent: Tie | None = None

    @property
    def root(self) -> Tie:
        root = self
        while root._parent:
            root = root._parent
        if root is not self:
            self._parent = root
        return root

    def join(self, other: Tie) -> None:
        if self.root is not other.root:
            other.root._parent = self.root


@dataclass(frozen=True)
class Axis:
    var: Var
    start: int = 0  # the author's coordinate of element 0
    tie: Tie = field(default_factory=Tie)

    @property
    def extent(self) -> int:
        return self.var.extent


def shifted(position: Expr, offset: int) -> Expr:
    return build.add(position, offset) if offset else position


@dataclass(frozen=True)
class Array:
    """A tensor, a view of one, or a call's result: element `axes` is `tensor(subscripts)`, provided that `valid`."""

    name: str
    tensor: Tensor
    axes: tuple[Axis, ...]
    subscripts: tuple[Expr, ...]
    valid: Expr = build.TRUE  # the checks on the subscripts
    uses: Uses = NOTHING  # of the subscripts
    labels: tuple[str, ...] | None = None
    rounded: Span | None = None  # as for a `Scalar`

    @classmethod
    def whole(cls, name: str, tensor: Tensor, axes: Sequence[Axis] | None = None) -> Array:
        axes = tuple(map(Axis, axes_for(tensor.shape)) if axes is None else axes)
        return cls(name, tensor, axes, tuple(a.var for a in axes))

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(a.extent for a in self.axes)

    @property
    def variables(self) -> tuple[Var, ...]:
        return tuple(a.var for a in self.axes)

    def at(self, positions: Sequence[Expr]) -> tuple[Expr, ...]:
        """The tensor's subscripts for one element, given from 0."""
        given: dict[Expr, Expr] = {a.var: position for a, position in zip(self.axes, positions)}
        if all(subscript in given for subscript in self.subscripts):
            return tuple(given[subscript] for subscript in self.subscripts)
        return tuple(walk.rewrite_all(self.subscripts, given=given))

    def element(self, positions: Sequence[Expr] = ()) -> Scalar:
        load = build.load(self.tensor, self.at(positions))
        value = build.select(self.valid, load, build.const(0, self.dtype))
        return Scalar(value, self.dtype, self.uses | DATA, rounded=self.rounded)


Value = Scalar | Array
