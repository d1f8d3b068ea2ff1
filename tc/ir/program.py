"""Programs: trees of statements in SSA form, so that each tensor is written once.

Sema makes one `Program` for each def and set of argument types. Inlining leaves one, with no `Call`.
A statement's indices are local to it, and two statements may use the same `Var`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from tc.diagnostics import CallSite, Origin
from tc.ir import build, walk
from tc.ir.dtypes import I64, DType
from tc.ir.expr import Const, Expr, Load, Tensor, Var, extents, numbered_axes

Combiner = Literal["add", "mul", "min", "max"]  # each is also the name of its `Op`
Reducer = Literal["add", "mul", "min", "max", "argmin", "argmax", "argsort"]

_ZERO = build.const(0)


def identity(op: Reducer, dtype: DType) -> Const:
    least, most = (-math.inf, math.inf) if dtype.is_float else dtype.limits
    return build.const({"add": 0, "mul": 1, "min": most, "max": least, "sort": most}[op.removeprefix("arg")], dtype)


@dataclass(frozen=True)
class Range:
    """`lo <= index < hi`. A range with constant bounds starts at 0, and its index is an axis.

    Other bounds are `int64` expressions of earlier indices, scalars and data; `index.within` then holds what is known.
    """

    index: Var
    lo: Expr
    hi: Expr

    @classmethod
    def of(cls, index: Var) -> Range:
        return cls(index, _ZERO, build.const(index.extent))

    @classmethod
    def between(cls, name: str, lo: Expr, hi: Expr) -> Range:
        """A range with a new index."""
        return cls(Var(name, I64, (lo.bounds[0], hi.bounds[1])), lo, hi)

    @property
    def constant(self) -> bool:
        return build.known(self.lo) == 0 and self.index.within == (0, build.known(self.hi))

    @property
    def conditions(self) -> list[Expr]:
        """For its index to lie in it."""
        return build.within(self.index, self.lo, self.hi)

    def every(self, period: int) -> Expr:
        """Whether its index is a multiple of `period` past its start."""
        return build.eq(build.mod(build.sub(self.index, self.lo), period), 0)


def volume(over: Iterable[Range]) -> int:
    """At most how many points there are."""
    return math.prod([max(0, (r.hi if r.lo is _ZERO else build.sub(r.hi, r.lo)).bounds[1]) for r in over])


def bounds_of(ranges: Iterable[Range]) -> list[Expr]:
    return [end for r in ranges for end in (r.lo, r.hi)]


def needed_for(roots: Sequence[Expr], ranges: Sequence[Range]) -> tuple[Range, ...]:
    """The ranges of the indices that `roots` use, and of those that their bounds use in turn."""
    used = set(walk.variables(*roots))
    for r in reversed(ranges):
        if r.index in used:
            used.update(walk.variables(r.lo, r.hi))
    return tuple(r for r in ranges if r.index in used)


def twins(ranges: Iterable[Range]) -> dict[Var, Var]:
    """A second variable for each index, to relate two points of the ranges."""
    return {r.index: replace(r.index) for r in ranges}


def _with_ends(ranges: Iterable[Range], ends: Sequence[Expr]) -> tuple[Range, ...]:
    return tuple(Range(r.index, lo, hi) for r, lo, hi in zip(ranges, ends[::2], ends[1::2]))


@dataclass(frozen=True, eq=False)
class Map:
    """`target(axes) = value`, for the whole of `target`. `value` has its type.

    Nothing reads the elements where `needed` is false, so they are not stored. It may be evaluated at any point.
    """

    target: Tensor
    axes: tuple[Var, ...]
    value: Expr
    origin: Origin
    absorbed: tuple[Origin, ...] = ()  # the statements that fusion has written out inside this one
    needed: Expr = build.TRUE

    @property
    def expressions(self) -> list[Expr]:
        return [self.value, self.needed]

    @property
    def element(self) -> Expr:
        """A read of what it writes at one point."""
        return build.load(self.target, self.axes)

    def rewritten(self, rule: walk.Rule | None = None, given: walk.Given | None = None) -> Self:
        value, needed = walk.rewrite_all(self.expressions, rule, given)
        return replace(self, value=value, needed=needed)


@dataclass(frozen=True)
class Rescaled:
    """A sum is `scale` times that of `guard ? exp((x - top) * rate) * factor : 0`, where `top` is the maximum of `x`.

    So it can follow a running maximum: the online softmax. Only `scale` reads `top` or any later result.
    """

    top: Tensor
    x: Expr
    rate: Expr
    guard: Expr
    factor: Expr
    scale: Expr


@dataclass(frozen=True)
class Centred:
    """A sum is that of `scale * (x - centre)^2`, which Welford's method finds before `centre` is known."""

    x: Expr
    centre: Expr
    scale: Expr


@dataclass(frozen=True, eq=False)
class Reduce:
    """`target(axes)` is `value` reduced over `ranges` from the identity, for the whole of `target`.

    `value` and `target` have the accumulator's type: 32 bits or more, or `bool` for `min` and `max`. Rounding the
    result, or continuing from earlier contents, is a later statement. `argmin` and `argmax` have one range, and an
    `int64` target that gets its index, or -1. `needed` is as for a `Map`.

    So has `argsort`, whose last axis counts places: it gets the index of the value that comes at that place in a stable
    sort, NaN last, or -1 past the end. Only `needed` may mention that axis, and no pass may move, shift or cut it.

    Rewrites add `online` and `block`, which change no meaning. `online` has each `Map` of its kernel written out.
    """

    target: Tensor
    axes: tuple[Var, ...]
    op: Reducer
    ranges: tuple[Range, ...]
    value: Expr
    origin: Origin
    absorbed: tuple[Origin, ...] = ()
    operands: DType | None = None  # a narrower type that the operands of its products may be rounded to
    needed: Expr = build.TRUE
    online: Rescaled | Centred | None = None  # how to find it in the same pass as the reduction that it reads
    block: int | None = None  # the most terms that one running total may take, if more would make it drift
    recomputed: bool = False  # it is a copy of a large product, for the readers just after it, whose kernel it shares

    @property
    def expressions(self) -> list[Expr]:
        return [self.value, self.needed, *bounds_of(self.ranges)]

    @property
    def element(self) -> Expr:
        """A read of what it writes at one point."""
        return build.load(self.target, self.axes)

    @property
    def gives_position(self) -> bool:
        return self.op in ("argmin", "argmax", "argsort")

    def rewritten(self, rule: walk.Rule | None = None, given: walk.Given | None = None) -> Self:
        value, needed, *ends = walk.rewrite_all(self.expressions, rule, given)
        online = self.online
        if online:
            parts = {name: e for name, e in vars(online).items() if isinstance(e, Expr)}
            changes: dict[str, Any] = dict(zip(parts, walk.rewrite_all(parts.values(), rule, given)))
            online = replace(online, **changes)
        return replace(self, value=value, needed=needed, ranges=_with_ends(self.ranges, ends), online=online)


@dataclass(frozen=True, eq=False)
class Update:
    """`target` is `base`, with `value` put at `subscripts` for each point of `ranges` where `predicate` holds.

    With no `op`, no two points write one element. With one it is a scatter that combines, in an accumulator's type
    other than `bool`. `predicate` is evaluated first, and holds the checks on `subscripts`.
    Inside a kernel that a rewrite has made, `base` may be `target` itself: the update then writes part of a new tensor.
    """

    target: Tensor
    base: Tensor
    ranges: tuple[Range, ...]
    subscripts: tuple[Expr, ...]
    value: Expr
    origin: Origin
    predicate: Expr = build.TRUE
    op: Combiner | None = None
    absorbed: tuple[Origin, ...] = ()

    @property
    def axes(self) -> tuple[Var, ...]:
        return tuple(r.index for r in self.ranges if r.constant)

    @property
    def expressions(self) -> list[Expr]:
        return [self.value, self.predicate, *self.subscripts, *bounds_of(self.ranges)]

    def rewritten(self, rule: walk.Rule | None = None, given: walk.Given | None = None) -> Self:
        value, predicate, *rest = walk.rewrite_all(self.expressions, rule, given)
        rank = len(self.subscripts)
        ranges = _with_ends(self.ranges, rest[rank:])
        return replace(self, value=value, predicate=predicate, subscripts=tuple(rest[:rank]), ranges=ranges)


@dataclass(frozen=True)
class Carry:
    """`current` is `initial` in the first iteration and then the last one's `next`; `final` is what the loop leaves."""

    initial: Tensor
    current: Tensor
    next: Tensor
    final: Tensor


class Flag(Carry):
    """Whether a loop is still going, at each point of the calls that map it.

    Where it is false it stays so, and the iterations change nothing that matters and check nothing. So leaving them out
    is an optimisation, and a pass that knows nothing of flags is still right.
    """


@dataclass(frozen=True, eq=False)
class Loop:
    """Runs `body` for each value of `range`, in order. What the body makes is seen outside only through `carries`.

    `range` may start anywhere. After inlining, its bounds are constants plus multiples of launch scalars and outer
    loop variables, which is what a host can evaluate to repeat launches.
    """

    range: Range
    carries: tuple[Carry, ...]
    body: tuple[Node, ...]
    origin: Origin
    on_host: bool = False  # it is there to bound memory, so its iterations must run one after another
    # A `bool` that `body` makes before it writes anything; the loop ends where that is false. Inlining leaves a `Flag`.
    condition: Tensor | None = None

    @property
    def flag(self) -> Flag | None:
        return next((carry for carry in self.carries if isinstance(carry, Flag)), None)


@dataclass(frozen=True)
class View:
    """An argument whose element `axes` is `tensor(subscripts)`. The subscripts may also use the call's own axes."""

    tensor: Tensor
    axes: tuple[Var, ...]
    subscripts: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Call:
    """Calls `callee` for each point of `axes` where `predicate` holds; it also holds the checks on the views.

    There is a `View` for each `Tensor` parameter and an expression for each `Var`. A result has the lengths of `axes`
    and then the callee's shape, and is 0 where `predicate` is false. `updates` has, for each of the callee's, the new
    value of the whole tensor that was viewed.
    """

    callee: Program
    axes: tuple[Var, ...]
    predicate: Expr
    arguments: tuple[View | Expr, ...]
    results: tuple[Tensor, ...]
    updates: tuple[Tensor, ...]
    site: CallSite

    @property
    def updated_views(self) -> list[View]:
        """The argument behind each of `updates`."""
        arguments = dict(zip(self.callee.parameters, self.arguments))
        return [view for parameter, _ in self.callee.updates if isinstance(view := arguments[parameter], View)]


Statement = Map | Reduce | Update
Step = Statement | Loop  # of a program that has been inlined
Node = Step | Call


@dataclass(frozen=True, eq=False)
class Program:
    """A parameter is a `Tensor`, or a `Var` for a scalar passed at launch. Constants and defs are not among them.

    A result may be any tensor in scope, a parameter or another result too: fusion adds the copies that are needed.
    """

    name: str
    parameters: tuple[Tensor | Var, ...]
    body: tuple[Node, ...]
    results: tuple[tuple[str, Tensor], ...]
    updates: tuple[tuple[Tensor, Tensor], ...]  # each `inout` parameter, and its last value
    origin: Origin

    @property
    def outputs(self) -> list[Tensor]:
        """What its caller sees."""
        return [tensor for _, tensor in (*self.results, *self.updates)]


def domain(statement: Statement) -> tuple[Range, ...]:
    """All that its value is evaluated over."""
    if isinstance(statement, Update):
        return statement.ranges
    return (*map(Range.of, statement.axes), *(() if isinstance(statement, Map) else statement.ranges))


def is_sort(node: Node) -> bool:
    return isinstance(node, Reduce) and node.op == "argsort"


def evaluated_over(statement: Statement) -> list[Range]:
    """As `domain`, but the places of a sort all share one evaluation of its keys."""
    places = statement.axes[-1:] if is_sort(statement) else ()
    return [r for r in domain(statement) if r.index not in places]


def steps(body: Iterable[Node]) -> Iterator[Step]:
    for node in body:
        assert not isinstance(node, Call), "calls have been inlined"
        yield node


def statements(body: Iterable[Node]) -> Iterator[Statement]:
    """In order, those inside loops too. For inlined programs."""
    for step in steps(body):
        yield from statements(step.body) if isinstance(step, Loop) else (step,)


def loops(body: Iterable[Node]) -> Iterator[Loop]:
    """The outer ones first."""
    for node in body:
        if isinstance(node, Loop):
            yield node
            yield from loops(node.body)


def is_whole(shape: Sequence[int], axes: Sequence[Var], subscripts: Sequence[Expr]) -> bool:
    """Whether, as `axes` run, the subscripts go through all of a tensor in order."""
    in_order = all(build.subscript(a) is build.subscript(s) for a, s in zip(axes, subscripts))
    return extents(axes) == tuple(shape) and in_order


def any_of(flags: Tensor, origin: Origin) -> Map | Reduce:
    """Whether any of its elements is true."""
    axes, target = numbered_axes(flags.shape), Tensor(flags.name, flags.dtype, ())
    ranges, element = tuple(Range.of(a) for a in axes if a.extent != 1), build.load(flags, axes)
    return Reduce(target, (), "max", ranges, element, origin) if ranges else Map(target, (), element, origin)


def copied(statement: Statement) -> Tensor | None:
    """The tensor that the statement merely copies."""
    match statement:
        case Map(_, axes, Load(tensor, subscripts)) if is_whole(tensor.shape, axes, subscripts):
            return tensor
    return None


def continued(reduction: Reduce, statement: Statement) -> bool:
    """Whether the statement is the rest of the author's reduction, which combines it with earlier contents."""
    return not isinstance(statement, Reduce) and replace(reduction.origin, name="") == replace(
        statement.origin, name=""
    )


def lineage(tensor: Tensor, parents: Mapping[Tensor, Tensor]) -> list[Tensor]:
    """The tensor and those that it was made from by updates, latest first."""
    found = [tensor]
    while found[-1] in parents:
        found.append(parents[found[-1]])
    return found


def origins(members: Iterable[Statement]) -> list[Origin]:
    """The authors' statements that these stand for."""
    return [origin for statement in members for origin in (*statement.absorbed, statement.origin)]


def expressions(members: Iterable[Statement]) -> list[Expr]:
    return [e for statement in members for e in statement.expressions]


def reads(node: Node) -> list[Tensor]:
    """The tensors from outside `node` that it needs."""
    memo = vars(node)  # every pass asks, and most leave most statements as they are
    if "_reads" not in memo:
        memo["_reads"] = _reads(node)
    return list(memo["_reads"])


def _reads(node: Node) -> list[Tensor]:
    if isinstance(node, Call):
        views = [a for a in node.arguments if isinstance(a, View)]
        scalars = [e for a in node.arguments for e in (a.subscripts if isinstance(a, View) else (a,))]
        found = [view.tensor for view in views] + walk.tensors(node.predicate, *scalars)
    elif isinstance(node, Loop):
        own = {c.current for c in node.carries} | {t for inner in node.body for t in writes(inner)}
        used = [t for inner in node.body for t in reads(inner)] + [c.next for c in node.carries]
        found = [c.initial for c in node.carries] + walk.tensors(*bounds_of([node.range]))
        found += [t for t in used if t not in own]
    else:
        found = walk.tensors(*node.expressions) + ([node.base] if isinstance(node, Update) else [])
    return list(dict.fromkeys(found))


def writes(node: Node) -> list[Tensor]:
    if isinstance(node, Call):
        return [*node.results, *node.updates]
    return [c.final for c in node.carries] if isinstance(node, Loop) else [node.target]


@dataclass(frozen=True)
class Layout:
    """How an argument lies in memory, if it is not dense, row-major and aligned."""

    strides: tuple[int, ...]  # in elements, of any sign
    misalignment: int = 0  # the first element's address, modulo 16


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[n + 1 :]) for n in range(len(shape)))
