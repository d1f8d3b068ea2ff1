"""Loop nests over flat arrays: what a mapping lowers a kernel to, and what the CUDA and C printers print.

Expressions are those of `tc.ir.expr`, with `Element` and `Intrinsic` in place of `Load`. They are evaluated where
they stand, as trees, so what is shared has been given a `Let`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeVar, cast

from tc.diagnostics import Origin
from tc.ir import walk
from tc.ir.dtypes import I64, DType
from tc.ir.expr import Check, Expr, Site, Var
from tc.ir.program import Combiner, Range

Space = Literal["global", "shared", "register"]


@dataclass(frozen=True)
class Segment:
    """Neighbouring axes of a ragged array. Where a mapping's offset moves by `step`, the real one moves by `stride`."""

    step: int
    stride: Expr
    unit: int = 1  # steps for each of `length`
    length: Expr | None = None  # of its slowest axis, if that changes


@dataclass(frozen=True)
class Packing:
    """How an array lies whose lengths are passed at launch. See `schedule/ragged.py`."""

    segments: tuple[Segment, ...]  # the slowest first
    lengths: tuple[Expr, ...]
    misalignment: Expr


@dataclass(frozen=True, eq=False)
class Array:
    """A register array of size 1 is a mutable scalar. On the CPU, `shared` is memory that belongs to one task."""

    name: str
    dtype: DType
    size: int
    space: Space
    alignment: int = 16  # element 0 lies `misalignment` bytes past a multiple of this
    misalignment: int = 0
    buffer: str | None = None  # the plan's buffer that a global array is; without one it lies in scratch
    packing: Packing | None = None


@dataclass(frozen=True, eq=False)
class Element(Expr):
    array: Array
    offset: Expr

    def __post_init__(self) -> None:
        self._settle(self.array.dtype)

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.offset,)

    def rebuilt(self, children: Sequence[Expr]) -> Expr:
        return Element(self.array, children[0])


@dataclass(frozen=True, eq=False)
class Address(Expr):
    """A pointer to an element, as the argument of a primitive."""

    array: Array
    offset: Expr
    written: bool

    def __post_init__(self) -> None:
        self._settle(I64)

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.offset,)

    def rebuilt(self, children: Sequence[Expr]) -> Expr:
        return Address(self.array, children[0], self.written)


@dataclass(frozen=True, eq=False)
class Descriptor(Expr):
    """A pointer to a tensor map over a global array, which the host encodes. See `tc.plan.TensorMap`."""

    array: Array
    offset: int  # in elements
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int
    written: bool

    def __post_init__(self) -> None:
        self._settle(I64)


@dataclass(frozen=True)
class Primitive:
    """A function that `header`, a path under `kernels/`, defines. The name may carry template arguments."""

    name: str
    header: str


# For a `Let` in a loop over one register's lanes, under no guard: `(value, n)` is the value that lane `lane ^ n` has.
EXCHANGE = Primitive("tc_shuffle", "cpu/vector.h")
# A vector that is used several times, which the compiler would otherwise load again for each.
IN_REGISTER = Primitive("tc_in_register", "cpu/vector.h")
# `(a, b, total)` adds to a vector the products of the two `bfloat16` or `int16` in each word of `a` and of `b`.
DOT_PAIRS = Primitive("tc_dot_pairs", "cpu/pairs.h")


@dataclass(frozen=True, eq=False)
class Intrinsic(Expr):
    """A primitive that gives a value."""

    primitive: Primitive
    args: tuple[Expr, ...]
    dtype: DType

    def __post_init__(self) -> None:
        self._settle(self.dtype)

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.args

    def rebuilt(self, children: Sequence[Expr]) -> Expr:
        return Intrinsic(self.primitive, tuple(children), self.dtype)


@dataclass(frozen=True)
class Let:
    var: Var
    value: Expr


@dataclass(frozen=True)
class Declare:
    """A register or shared array, not initialised. Shared arrays last as long as the kernel."""

    array: Array


@dataclass(frozen=True)
class Store:
    """With an `op`, combines with what is there, atomically if other threads can see it."""

    array: Array
    offset: Expr
    value: Expr
    op: Combiner | None = None


@dataclass(frozen=True)
class Copy:
    """`count` elements in one access of 4, 8 or 16 bytes, aligned to that on both sides."""

    target: Array
    target_offset: Expr
    source: Array
    source_offset: Expr
    count: int


@dataclass(frozen=True)
class Invoke:
    """A primitive called for its effect."""

    primitive: Primitive
    args: tuple[Expr, ...] = ()


@dataclass(frozen=True)
class For:
    var: Var
    lo: Expr
    hi: Expr
    step: int
    body: tuple[Instruction, ...]
    unroll: int | None = None  # 0 for wholly, 1 for not at all; None leaves it to the compiler
    # On the CPU: the iterations are independent, and run side by side in vector registers, this many in each. Such a
    # loop runs from 0 over whole registers, and holds no other like it.
    lanes: int = 0
    going: Expr | None = None  # a register; the loop ends after an iteration that leaves it false
    most: int | None = None  # iterations, where the branches around it allow fewer than its ends show


@dataclass(frozen=True)
class If:
    condition: Expr
    then: tuple[Instruction, ...]
    otherwise: tuple[Instruction, ...] = ()


@dataclass(frozen=True)
class Barrier:
    """For all the threads of a block."""


@dataclass(frozen=True)
class Comment:
    text: str


Instruction = Let | Declare | Store | Copy | Invoke | For | If | Barrier | Comment


@dataclass(frozen=True)
class Waves:
    """A launch is repeated for each of `ticks`, and every `period`-th is the next wavefront. Some may be empty."""

    ticks: Range
    period: int
    first: Expr


@dataclass(frozen=True)
class Remark:
    """Why a statement is slower than it might be."""

    position: int  # of the statement in its kernel, so that it holds for any equal kernel
    text: str
    warns: bool


@dataclass(frozen=True, eq=False)
class Nest:
    """One function: `body` runs for each value of the axes `block` and `thread`. On the CPU a block is a task.

    Its parameters are the global arrays, descriptors and unbound variables that `body` mentions.
    """

    name: str
    block: Var
    thread: Var
    body: tuple[Instruction, ...]
    mapping: str  # the mapping and its sizes, for a person
    resident_blocks: int | None = None  # that should fit on a multiprocessor; sets the registers for each thread
    needs_arch_features: bool = False  # must be built for sm_90a rather than sm_90
    vector_bytes: int = 0  # in one register of the CPU
    uncached: tuple[Array, ...] = ()  # whose whole vectors the CPU stores straight to memory
    remarks: tuple[Remark, ...] = ()
    waves: Waves | None = None
    tree: str = ""  # isl's schedule tree, if the nest came from one

    @functools.cached_property
    def signature(self) -> Signature:
        return Signature.of(self)


Symbol = Array | Var | Site
AnySymbol = TypeVar("AnySymbol", bound=Symbol)


@dataclass(frozen=True, eq=False)
class Instance:
    """One launch of a nest. Equal kernels share a nest, and each passes its own arrays, scalars and sites."""

    nest: Nest
    actuals: Mapping[Symbol, Symbol] = field(default_factory=dict)  # where they are not the nest's own
    origins: tuple[Origin, ...] = field(default=(), repr=False)
    bytes_moved: int = 0
    boundary: str = ""
    remarks: tuple[tuple[Origin, Remark], ...] = ()
    order: tuple[str, ...] = ()  # what keeps its loops in order
    numbers: tuple[int, ...] = ()  # of the kernels that it runs, for `Options.kernels`

    def actual(self, formal: AnySymbol) -> AnySymbol:
        return cast(AnySymbol, self.actuals.get(formal, formal))

    @property
    def symbols(self) -> list[Symbol]:
        """What it passes for each of its signature's."""
        return [self.actual(formal) for formal in self.nest.signature.symbols]

    @property
    def arrays(self) -> dict[Array, bool]:
        """Those that it passes by pointer, and whether each is written."""
        return {self.actual(array): written for array, written in self.nest.signature.arrays.items()}


@dataclass(frozen=True, eq=False)
class HostLoop:
    range: Range
    body: tuple[Instance | HostLoop, ...]
    period: int = 1  # see `plan.Repeat`
    flag: Array | None = None  # the same


def instructions(body: Iterable[Instruction]) -> Iterator[Instruction]:
    """In order, nested ones too."""
    pending = list(body)[::-1]
    while pending:
        instruction = pending.pop()
        yield instruction
        if isinstance(instruction, For):
            pending += instruction.body[::-1]
        elif isinstance(instruction, If):
            pending += (*instruction.then, *instruction.otherwise)[::-1]


def operands(instruction: Instruction) -> tuple[Expr, ...]:
    """The instruction's own expressions, with an `Address` for each array that it names."""
    match instruction:
        case Let(_, value) | If(value):
            return (value,)
        case Store(array, offset, value):
            return Address(array, offset, True), value
        case Copy(target, target_offset, source, source_offset):
            return Address(target, target_offset, True), Address(source, source_offset, False)
        case Invoke(_, args):
            return args
        case For(_, lo, hi):
            return lo, hi
    return ()


@dataclass(frozen=True)
class Signature:
    """A nest's parameters, in the order that both its function and its launch have them. The status comes last."""

    arrays: dict[Array, bool]  # and whether each is written
    descriptors: tuple[Descriptor, ...]
    scalars: tuple[Var, ...]
    checks: tuple[Check, ...]

    @property
    def symbols(self) -> list[Symbol]:
        """All that the nest takes from outside."""
        return [*self.arrays, *(d.array for d in self.descriptors), *self.scalars, *(c.site for c in self.checks)]

    @classmethod
    def of(cls, nest: Nest) -> Signature:
        body = list(instructions(nest.body))
        bound = {nest.block, nest.thread, *(i.var for i in body if isinstance(i, Let | For))}
        nodes = list(walk.nodes(*(e for instruction in body for e in operands(instruction))))
        arrays: dict[Array, bool] = {}
        for node in nodes:
            if isinstance(node, Element | Address) and node.array.space == "global":
                arrays[node.array] = arrays.get(node.array, False) or (isinstance(node, Address) and node.written)
        descriptors = tuple(node for node in nodes if isinstance(node, Descriptor))
        scalars = tuple(node for node in nodes if isinstance(node, Var) and node not in bound)
        return cls(arrays, descriptors, scalars, tuple(node for node in nodes if isinstance(node, Check)))
