"""Recognises a contraction, and the roles of its axes, from what its accesses mention. It knows no device.

A contraction is a set of reductions whose values are functions of *operands*, each of which ignores either the rows
or the columns of the result. So a tile of the result needs only a strip of each operand.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tc.analysis import bounds, costs
from tc.ir import build, walk
from tc.ir.dtypes import F16, I8, I32, U8, DType
from tc.ir.expr import Cast, Check, Const, Expr, Load, Op, Select, Var, extent, extents
from tc.ir.factors import Factor, accumulate, factors_of, is_positive, multiply_add, product_of, scaled
from tc.ir.kernel import Kernel
from tc.ir.program import Reduce, Statement, bounds_of, identity

_MOST_OPERANDS = 12
_LONGEST_BOX = 1 << 40  # positions in that of an `int64` range would overflow
_MOST_NODES = 600  # also bounds the recursion over a value


@dataclass(frozen=True)
class Accumulation:
    """One reduction. It is a sum of `products` of a left and a right operand, or else `value` of the operands."""

    statement: Reduce
    products: tuple[tuple[Expr, Expr], ...] = ()
    value: Expr | None = None  # besides operands, it mentions only batch axes and scalars
    factors: tuple[Factor, ...] = ()  # taken out of the sum; they may mention any axis of the result

    def step(self, total: Expr, operands: Mapping[Expr, Expr]) -> Expr:
        """`total` with one more term, given what stands for each operand and batch axis."""
        if self.value is not None:
            return accumulate(self.statement.op, total, walk.substitute(self.value, operands))
        for left, right in self.products:
            total = multiply_add(operands[left], operands[right], total)
        return total

    def finish(self, total: Expr) -> Expr:
        """The statement's value, over the axes of the result."""
        return (
            build.select(bounds.has_terms(self.statement.ranges), scaled(total, self.factors), 0)
            if self.factors
            else total
        )


@dataclass(frozen=True)
class Contraction:
    """Operands have the accumulator's type if they are multiplied.

    The depth is a box. A mapping leaves out of each tile the terms beyond the `bounds.hull` of `live`, and may
    evaluate the operands anywhere else. Their own guards do the rest.
    """

    batch: tuple[Var, ...]
    rows: tuple[Var, ...]
    columns: tuple[Var, ...]
    depth: tuple[Var, ...]  # the reduction indices, which stand for those of every statement
    left: tuple[Expr, ...]  # operands that mention no column
    right: tuple[Expr, ...]  # operands that mention no row
    accumulations: tuple[Accumulation, ...]
    live: tuple[Expr, ...] = ()  # conditions for a term to be in the statements' ranges
    needed: tuple[Expr, ...] = ()  # conditions for a point of the result to be read
    # Otherwise a guard zeroes just one operand, and lets the other's NaN through. A mapping must then evaluate again,
    # term by term, each total that is not finite.
    is_exact: bool = True

    @property
    def length(self) -> int:
        """How many terms a point is likely to have."""
        return max(1, costs.likely_volume(self.accumulations[0].statement.ranges))

    def transposed(self) -> Contraction:
        swapped = tuple(replace(a, products=tuple((r, l) for l, r in a.products)) for a in self.accumulations)
        sides = {"rows": self.columns, "columns": self.rows, "left": self.right, "right": self.left}
        return replace(self, accumulations=swapped, **sides)  # type: ignore[arg-type]


def is_contraction(statement: Statement) -> bool:
    """Whether two operands are each used again along an axis of the result that the other varies with."""
    if not isinstance(statement, Reduce) or statement.op == "argsort":
        return False
    return _roles(statement.axes, _accesses([statement.value], [r.index for r in statement.ranges])) is not None


def recognise(kernel: Kernel) -> Contraction | None:
    """For a kernel of independent reductions with no inner axes. Its epilogue is `kernel.substituted()[1]`."""
    if kernel.has_loop or not kernel.reductions or any(kernel.inner(s) for s in kernel.statements):
        return None
    return contraction_of(kernel.substituted()[0], kernel.outer)


def contraction_of(
    reductions: Sequence[Reduce], axes: Sequence[Var], columns: Sequence[Var] | None = None
) -> Contraction | None:
    """`axes` are those of the result. The columns are found too, unless they are given."""
    unified = _over_one_depth(reductions)
    if unified is None:
        return None
    depth, live, values = unified
    if walk.count(*values) > _MOST_NODES:
        return None
    if not {r.target for r in reductions}.isdisjoint(walk.tensors(*values, *live)):
        return None
    accesses = _accesses(values, depth)
    # An axis that only chooses the range, as a segment or a part of a split does, shares no operand along it.
    sided = [a for a in axes if a not in walk.variables(*live) or any(a in access for access in accesses)]
    roles = _roles(sided, accesses) if columns is None else (_apart(sided, columns, accesses), tuple(columns))
    if roles is None or not roles[0] or _sweeps_too_far(depth, live, values, (*roles[0], *roles[1])):
        return None
    sides = _Sides(*roles, depth, live)
    accumulations = [sides.accumulation(statement, value) for statement, value in zip(reductions, values)]
    found = tuple(a for a in accumulations if a is not None)
    if len(found) < len(reductions) or not sides.left or not sides.right:
        return None
    if len(sides.left) + len(sides.right) > _MOST_OPERANDS:
        return None
    batch = tuple(axis for axis in axes if axis not in (*sides.rows, *sides.columns))
    wanted = [build.conjuncts(r.needed) for r in reductions]
    needed = tuple(c for c in wanted[0] if all(c in own for own in wanted))
    operands = tuple(sides.left), tuple(sides.right)
    return Contraction(batch, sides.rows, sides.columns, depth, *operands, found, live, needed, sides.is_exact)


def _sweeps_too_far(depth: Sequence[Var], live: Sequence[Expr], values: Sequence[Expr], sides: Sequence[Var]) -> bool:
    """Whether a tile might run through a box that no tensor limits, as that of `k in 0:n` under a guard is."""
    if not live or max(extents(depth)) <= max((tensor.size for tensor in walk.tensors(*values)), default=0):
        return False
    if len(depth) > 1 or extent(depth) > _LONGEST_BOX:
        return True
    return not bounds.Tile({}).points(live, (*depth, *sides)).is_exact


def _accesses(values: Sequence[Expr], depth: Sequence[Var]) -> list[set[Var]]:
    return [set(walk.variables(load)) for load in walk.loads(*values) if walk.mentions(load, depth)]


def _over_one_depth(reductions: Sequence[Reduce]) -> tuple[tuple[Var, ...], tuple[Expr, ...], list[Expr]] | None:
    """The box of the first statement's ranges, the conditions for its points, and every statement's value over it."""
    for r in reductions:
        if r.gives_position or not walk.is_harmless(*bounds_of(r.ranges)) or not bounds.are_independent(r.ranges):
            return None
    boxes = [bounds.box_of(r.ranges) for r in reductions]
    depth, _, live = boxes[0]
    values = []
    for r, (own, given, conditions) in zip(reductions, boxes):
        value, *conditions = walk.rewrite_all(
            [walk.substitute(r.value, given), *conditions], given=dict(zip(own, depth))
        )
        if extents(own) != extents(depth) or conditions != live:
            return None
        values.append(value)
    return (depth, tuple(live), values) if depth and extent(depth) else None


def _apart(axes: Sequence[Var], others: Sequence[Var], accesses: Sequence[set[Var]]) -> tuple[Var, ...]:
    """The axes that share no access with any of `others`."""
    together = set(others).union(*(access for access in accesses if not access.isdisjoint(others)))
    return tuple(axis for axis in axes if axis not in together)


def _roles(axes: Sequence[Var], accesses: Sequence[set[Var]]) -> tuple[tuple[Var, ...], tuple[Var, ...]] | None:
    """The rows and columns that give the most reuse. The columns have the later axis."""
    candidates = []
    for seed in axes:
        if any(seed in access for access in accesses):
            rows = _apart(axes, [seed], accesses)
            if any(not access.isdisjoint(rows) for access in accesses):
                columns = _apart(axes, rows, accesses)
                candidates.append(sorted([rows, columns], key=lambda side: list(axes).index(side[-1])))
    if not candidates:
        return None
    rows, columns = max(candidates, key=lambda sides: sorted(map(extent, sides)))
    return rows, columns


def without_nan_tests(value: Expr) -> Expr:
    """A gradient's terms are 0 where they would be a false NaN. Without that test, only a total that is NaN differs."""

    def rule(node: Expr) -> Expr | None:
        is_test = isinstance(node, Select) and _is_zero(node.then)
        nan = build.op("isnan", node.children[2]) if is_test else None
        return node.children[2] if is_test and nan in build.conjuncts(node.children[0]) else None

    return walk.rewrite(value, rule) if value.dtype.is_float else value


def _is_zero(e: Expr) -> bool:
    return isinstance(e, Const) and e.value == 0


class _Sides:
    """Cuts values into operands, and collects those."""

    def __init__(
        self, rows: tuple[Var, ...], columns: tuple[Var, ...], depth: tuple[Var, ...], live: tuple[Expr, ...]
    ) -> None:
        self.rows, self.columns, self.depth, self.live = rows, columns, depth, live
        self.left: dict[Expr, None] = {}
        self.right: dict[Expr, None] = {}
        self.is_exact = True

    def accumulation(self, statement: Reduce, value: Expr) -> Accumulation | None:
        if statement.op == "add":
            plain = without_nan_tests(value)
            guards, term = bounds.guarded(plain, build.const(0, value.dtype))
            # A factor that leaves the sum is applied even where there is no term, and so might turn 0 into NaN.
            is_plain = plain is value and not guards
            fixed = [f for f in factors_of(term) if not walk.mentions(f[1], self.depth)]
            outside = [
                f for f in fixed if is_positive(f[1]) or (is_plain and (not self.live or walk.is_harmless(f[1])))
            ]
            inside = [f for f in factors_of(term) if f not in outside]
            ragged = tuple(c for c in self.live if walk.mentions(c, (*self.rows, *self.columns)))
            if products := self._products(product_of(inside, value), (*ragged, *guards), ()):
                self.left.update(dict.fromkeys(left for left, _ in products))
                self.right.update(dict.fromkeys(right for _, right in products))
                self.is_exact &= plain is value and not (ragged and value.dtype.is_float)
                return Accumulation(statement, tuple(products), None, tuple(outside))
        if self.live and all(map(self._mixed, self.live)):
            return (
                None  # beyond a tile's hull operands are zeros, so one of them must be a condition that is then false
            )
        general = self._general(build.select(build.both(*self.live), value, identity(statement.op, value.dtype)))
        return None if general is None else Accumulation(statement, (), general)

    def _mixed(self, e: Expr) -> bool:
        return walk.mentions(e, self.rows) and walk.mentions(e, self.columns)

    def _products(
        self, value: Expr, guards: tuple[Expr, ...], factors: tuple[Factor, ...]
    ) -> list[tuple[Expr, Expr]] | None:
        """`guards ? value * factors : 0` as a sum of products of a left and a right operand."""
        if self._mixed(value):
            match value:
                case Select(condition, then, otherwise) if _is_zero(otherwise):
                    return self._products(then, (*guards, *bounds.conjuncts(condition)), factors)
                case Select(condition, then, otherwise) if _is_zero(then):
                    return self._products(otherwise, (*guards, *bounds.conjuncts(bounds.negation(condition))), factors)
                case Op("add" | "sub" as name, (a, b)) if self._mixed(a) and self._mixed(b):
                    sign = (("mul", build.const(-1, value.dtype)),) * (name == "sub")
                    first, second = self._products(a, guards, factors), self._products(b, guards, factors + sign)
                    return first + second if first and second else None
        parts = [*factors_of(value), *factors]
        mixed = [part for part in parts if self._mixed(part[1])]
        if len(mixed) == 1 and mixed[0][0] == "mul" and isinstance(mixed[0][1], Select) and mixed[0][1] is not value:
            parts.remove(mixed[0])
            unsafe = walk.has_checks(*(e for _, e in parts))  # they would no longer be evaluated everywhere
            return None if unsafe else self._products(mixed[0][1], guards, tuple(parts))
        if mixed or any(map(self._mixed, guards)):
            return None
        on_right = [part for part in parts if walk.mentions(part[1], self.columns)]
        left = self._guarded(product_of([p for p in parts if p not in on_right], value), guards, self.columns)
        right = self._guarded(product_of(on_right, value), guards, self.rows)
        if left is None or right is None:
            return None
        # Padding, a guard that only keeps a subscript in bounds, may count as 0.
        padding = tuple(limit for load in walk.loads(*(e for _, e in parts)) for limit in bounds.load_limits(load))
        one_sided = (guard for guard in guards if walk.mentions(guard, (*self.rows, *self.columns)))
        self.is_exact &= not value.dtype.is_float or all(bounds.implies(padding, guard) for guard in one_sided)
        return [(left, right)]

    def _guarded(self, operand: Expr, guards: Sequence[Expr], foreign: Sequence[Var]) -> Expr | None:
        own = [guard for guard in guards if not walk.mentions(guard, foreign)]
        guarded = build.select(build.both(*own), operand, 0)
        return guarded if len(own) == len(guards) else bounds.in_bounds_only(guarded)

    def _foreign(self, operand: Expr) -> tuple[Var, ...]:
        return self.rows if walk.mentions(operand, self.columns) else self.columns

    def _general(self, value: Expr) -> Expr | None:
        """Takes as operands the largest parts of `value` that keep to one side."""

        def mixed_parts(node: Expr) -> Sequence[Expr]:
            return node.children if self._mixed(node) else ()

        def certain_parts(node: Expr) -> Sequence[Expr]:
            return walk.always_evaluated(node) if self._mixed(node) else ()

        certain = set(walk.nodes(value, children=certain_parts))
        operands: dict[Expr, Expr] = {}
        for node in walk.nodes(value, children=mixed_parts):
            if self._mixed(node):
                if isinstance(node, Load | Check):
                    return None
            elif walk.mentions(node, (*self.rows, *self.columns, *self.depth)) or walk.reads_or_checks(node):
                # What lies outside a range may never have been written.
                own = [c for c in self.live if set(walk.variables(c)).isdisjoint(self._foreign(node))]
                guarded = build.select(build.both(*own), node, 0) if walk.loads(node) else node
                operand = node if node in certain else bounds.in_bounds_only(guarded)
                if operand is None:
                    return None
                operands[node] = operand
                (self.right if walk.mentions(node, self.columns) else self.left)[operand] = None
        return walk.substitute(value, operands)


def unwidened(operand: Expr, either: DType = F16) -> Expr:
    """The operand in the 16-bit float or 8-bit integer type that holds it exactly, if there is one, or else as it is.

    Both floats hold an 8-bit float, which gets the type `either`.
    """
    match operand:
        case Cast(value) if value.dtype.is_float and value.dtype.bits == 16 and operand.dtype.is_float:
            return value
        case Cast(value) if value.dtype in (I8, U8) and operand.dtype is I32:
            return value
        case Cast(value) if value.dtype.is_float8:
            return build.cast(value, either)
        case Select(condition, then, otherwise) if _is_zero(otherwise) and unwidened(then) is not then:
            return build.select(condition, unwidened(then, either), 0)
    return operand
