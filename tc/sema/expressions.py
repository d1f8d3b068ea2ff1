"""Evaluates the expressions of one statement to IR."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from tc.diagnostics import Span
from tc.ir import build, walk
from tc.ir.expr import Expr, Var, axis
from tc.sema import builtins, operators, precision
from tc.sema.accesses import ALWAYS, Guard, Reach
from tc.sema.context import Frame
from tc.sema.nodes import TK_CALL, Access, Builtin, Conversion, Index, Read
from tc.sema.spaces import Domain, Space
from tc.sema.values import NOTHING, Array, Axis, Scalar, Tie, Uses, Value, union
from tc.sema.wording import count, quoted, subscripted, with_indices
from tc.syntax import tree

_MOST_REPEATS = 50_000  # of parts of `where` names, each under other conditions


@dataclass(frozen=True)
class Selection:
    """What one item picks from one axis."""

    position: Expr  # from 0
    kept: Axis | None = None  # the axis that `*` or `lo:hi` leaves, which `position` uses
    valid: Expr = build.TRUE
    uses: Uses = NOTHING

    def at(self, index: Var) -> Expr:
        """The position, with another index for the axis that is kept."""
        assert self.kept is not None
        return walk.substitute(self.position, {self.kept.var: index})


@dataclass
class Memo:
    """What the evaluators of one pass over a statement share."""

    statement: tree.Assignment | None = None
    values: dict[tuple[tree.Node, Guard], Value] = field(default_factory=dict)
    results: dict[tuple[tree.Node, Guard], list[Value]] = field(default_factory=dict)
    nodes: set[tree.Node] = field(default_factory=set)
    ties: defaultdict[str, Tie] = field(default_factory=lambda: defaultdict(Tie))
    updates: list[Array] = field(default_factory=list)  # the new values of `inout` arguments


class Evaluator:
    """Made by `calls.evaluator`: the arguments of a call are expressions in turn, so `call` is handed in."""

    def __init__(
        self, frame: Frame, space: Space, memo: Memo, call: Callable[[Evaluator, TK_CALL, Guard], list[Value]]
    ) -> None:
        self.frame = frame
        self.space = space
        self.memo = memo
        self.call = call

    def within(self, space: Space) -> Evaluator:
        return Evaluator(self.frame, space, self.memo, self.call)

    def value(self, node: tree.Node, guard: Guard = ALWAYS) -> Value:
        """An `Array` here has at least one axis, and no labels."""
        memo = self.memo
        if (node, guard) not in memo.values:
            if len(memo.values) - len(memo.nodes) > _MOST_REPEATS:
                problem = "the `where` names of this statement multiply into too many cases"
                raise self.frame.error(node.span, f"{problem}; give some of them statements of their own")
            memo.nodes.add(node)
            memo.values[node, guard] = self._evaluate(node, guard)
        return memo.values[node, guard]

    def scalar(self, node: tree.Node, guard: Guard, user: str) -> Scalar:
        value = self.value(node, guard)
        if isinstance(value, Scalar):
            return value
        written = with_indices(node, len(value.axes))
        problem = f"{user} works on scalars only, and {quoted(node.span)} has {count(len(value.axes), 'axis')}"
        example = subscripted("O", len(value.axes))
        raise self.frame.error(node.span, f"{problem}; subscript both sides, as in `{example} = ... {written} ...`")

    def integer(self, node: tree.Node, guard: Guard, user: str) -> Scalar:
        value = self.scalar(node, guard, user)
        if not value.dtype.is_integer:
            problem = f"{user} must be an integer, and {quoted(node.span)} is {value.dtype}"
            raise self.frame.error(node.span, f"{problem}; cast it with `int(...)` if that is meant")
        return value

    def _evaluate(self, node: tree.Node, guard: Guard) -> Value:
        frame = self.frame
        match node:
            case tree.Literal(value=literal):
                return Scalar.literal(literal, frame.loose)
            case Index(name=name):
                return self.space.index(name, node.span)
            case Read(name=name):
                return frame.scalars.get(name) or self.settled(frame.tensors[name], node.span, guard)
            case Access() | tree.Subscripted():
                base = self.base(node, guard)
                if isinstance(base, Scalar):
                    self.expanded(node.items, self.title(node), 0, node.span)
                    return base
                view = self.view(base, self.selections(base, node.items, node.span, guard))
                return self.settled(view, node.span, guard)
            case TK_CALL():
                return self.settled(self.call(self, node, guard)[0], node.span, guard)
            case Builtin(name=name) | Conversion(name=name):
                return self.apply(node, [self.scalar(item, guard, f"`{name}`") for item in self.spelt_out(node.items)])
            case tree.Infix():
                return self._logical(node, guard) if node.ops[0] in ("&&", "||") else self._infix(node, guard)
            case tree.Unary(op=op, operand=operand):
                return operators.unary(frame, op, self.scalar(operand, guard, f"`{op}`"), operand.span)
            case tree.Conditional():
                return self._conditional(node, guard)
        assert isinstance(node, tree.AxisLength)
        array = frame.tensors.get(node.tensor.id)
        shape = array.shape if array else ()
        if node.axis >= len(shape):
            raise frame.error(node.span, f"`{node.tensor.id}` has {count(len(shape), 'axis')}, counted from 0")
        return Scalar.integer(shape[node.axis])

    def apply(self, node: Builtin | Conversion, operands: Sequence[Scalar]) -> Scalar:
        if isinstance(node, Conversion):
            dtype = self.frame.element_type(node.name)
            if not dtype.is_complex:
                operators.require_real(self.frame, operands, f"a cast to {dtype}", node.span)
            precision.warn_of_conversion(self.frame, operands[0], dtype)
            return operators.convert(operands[0], dtype)
        return builtins.apply(self.frame, node.name, operands, node.span)

    def _infix(self, node: tree.Infix, guard: Guard) -> Scalar:
        total = self.scalar(node.operands[0], guard, f"`{node.ops[0]}`")
        for op, operand in zip(node.ops, node.operands[1:]):
            span = node.span if operand is node.operands[-1] else replace(node.span, end=operand.span.end)
            if not node.span.start < span.end <= node.span.end:  # the operand is a `where` name
                span = node.span
            left, right = total, self.scalar(operand, guard, f"`{op}`")
            total = operators.binary(self.frame, op, left, right, span)
            if isinstance(self.space, Domain) and precision.wraps(self.space, guard, op, left, right, total):
                total = replace(total, wrapped=span)
        return total

    def _logical(self, node: tree.Infix, guard: Guard) -> Scalar:
        is_and = node.ops[0] == "&&"
        tests, uses = [], NOTHING
        for operand in node.operands:
            value = self.scalar(operand, guard, f"`{node.ops[0]}`")
            tests.append(operators.condition(self.frame, value, operand.span))
            guard = guard.under(tests[-1] if is_and else build.op("not", tests[-1]), value.uses)
            uses |= value.uses
        return operators.truth_value(build.both(*tests) if is_and else build.either(*tests), uses)

    def _conditional(self, node: tree.Conditional, guard: Guard) -> Scalar:
        tested = self.scalar(node.condition, guard, "`?:`")
        test = operators.condition(self.frame, tested, node.condition.span)
        then = self.scalar(node.then, guard.under(test, tested.uses), "`?:`")
        otherwise = self.scalar(node.otherwise, guard.under(build.op("not", test), tested.uses), "`?:`")
        return operators.select(self.frame, test, tested, then, otherwise)

    def settled(self, value: Value, span: Span, guard: Guard = ALWAYS) -> Value:
        """A labelled array is an access, and one with no axes is a scalar."""
        if isinstance(value, Array) and value.labels:
            items = [Index(span, label) for label in value.labels]
            value = self.view(value, self.selections(value, items, span, guard))
        return value.element() if isinstance(value, Array) and not value.axes else value

    def title(self, node: Access | tree.Subscripted) -> str:
        return node.name if isinstance(node, Access) else quoted(node.call.span).strip("`")

    def base(self, node: Access | tree.Subscripted, guard: Guard) -> Value:
        """What the node subscripts."""
        if isinstance(node, Access):
            return self.frame.scalars.get(node.name) or self.frame.tensors[node.name]
        value = self.value(node.call, guard)
        return replace(value, name=self.title(node)) if isinstance(value, Array) else value

    def spelt_out(self, items: Sequence[tree.Node]) -> list[tree.Node]:
        """With `...` as its indices."""
        dots = range(len(self.frame.signature.dots))
        lists = [[Index(i.span, f"...{n}") for n in dots] if isinstance(i, tree.Dots) else [i] for i in items]
        return [item for group in lists for item in group]

    def expanded(self, items: Sequence[tree.Node], name: str, rank: int, span: Span) -> list[tree.Node]:
        items = self.spelt_out(items)
        if len(items) != rank:
            has = f"has {count(rank, 'axis')}" if rank else "is a scalar here"
            raise self.frame.error(span, f"`{name}` {has}, so it takes {count(rank, 'subscript')}, not {len(items)}")
        return items

    def selections(self, array: Array, items: Sequence[tree.Node], span: Span, guard: Guard) -> list[Selection]:
        items = self.expanded(items, array.name, len(array.axes), span)
        return [self.selection(array, number, item, guard) for number, item in enumerate(items)]

    def selection(self, array: Array, number: int, item: tree.Node, guard: Guard) -> Selection:
        whole = array.axes[number]
        if isinstance(item, tree.Star):
            return Selection(whole.var, whole)
        if isinstance(item, tree.Slice):
            lo, hi = [self.integer(end, guard, "the end of a slice") for end in (item.lo, item.hi)]
            kept = Axis(axis(whole.var.name, self._length(lo, hi, item.span)))
            reach = Reach(lo, kept.extent, array.name, number, whole, item.span, False, guard)
            position = kept.var if reach.position is build.const(0) else build.add(reach.position, kept.var)
            return Selection(position, kept, self.space.check(reach), lo.uses | hi.uses)
        value = self.integer(item, guard, "a subscript")
        if isinstance(item, Index):
            self.memo.ties[item.name].join(whole.tie)
        reach = Reach(value, 1, array.name, number, whole, item.span, isinstance(item, Index), guard)
        return Selection(reach.position, None, self.space.check(reach), value.uses)

    def _length(self, lo: Scalar, hi: Scalar, span: Span) -> int:
        difference = build.sub(hi.index, lo.index)
        length = build.known(difference)
        if length is None:
            uses = lo.uses | hi.uses
            left = {node.name for node in walk.nodes(difference) if isinstance(node, Var)}
            left |= {tensor.name for tensor in walk.tensors(difference)}
            # In `p * B:(p + 1) * B` only `B` has to be known.
            launch = _settling(difference, uses.launch) or uses.launch & left
            if launch or uses.loops & left:
                needs = Uses(launch=launch) if launch else Uses(loops=uses.loops & left)
                self.frame.constant(replace(hi, uses=needs, constant=None), span, "the length of a slice")
            raise self.frame.misfit(span, f"the length of the slice {quoted(span)} is not constant")
        if length < 0:
            values = f"{lo.constant}:{hi.constant}"
            ends = f" is {values}, which" if lo.constant is not None and values != span.text else ""
            raise self.frame.misfit(
                span, f"the slice {quoted(span)}{ends} ends before it starts: its length is {length}"
            )
        return length

    def view(self, array: Array, selections: Sequence[Selection]) -> Array:
        axes = tuple(s.kept for s in selections if s.kept)
        valid = build.both(array.valid, *[s.valid for s in selections])
        uses = array.uses | replace(union(s.uses for s in selections), tested=frozenset())
        subscripts = array.at([s.position for s in selections])
        return replace(array, axes=axes, subscripts=subscripts, valid=valid, uses=uses, labels=None)


def _settling(length: Expr, launch: frozenset[str]) -> frozenset[str]:
    """One launch scalar whose value alone would make `length` constant, if there is one."""
    for var in walk.variables(length):
        if var.name in launch and build.known(walk.substitute(length, {var: build.const(3, var.dtype)})) is not None:
            return frozenset({var.name})
    return frozenset()
