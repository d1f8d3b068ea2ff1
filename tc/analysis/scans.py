"""Recognises a loop as a scan: each carried value steps by an associative operation on values that do not depend on it.

Such steps can be summarised for a stretch of the loop without knowing the state that enters it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tc.analysis import costs
from tc.diagnostics import Origin
from tc.ir import build, walk
from tc.ir.dtypes import BOOL
from tc.ir.expr import Cast, Expr, Load, Op, Select, Tensor, Var
from tc.ir.kernel import Kernel, Output
from tc.ir.program import Carry, Loop, Map, Range, Update, identity, origins, reads, statements, volume

# What a stretch of steps makes of the identity, and for `h = a * h + b` then the product of its `a`.
# A state is a summary with no product: all that has happened so far.
Summary = tuple[Expr, ...]

SHORTEST = 32  # steps; fewer are as quick one after another
_EXTREMES = {"min": "min", "max": "max", "fmin": "fmin", "fmax": "fmax"}
_LOGICAL = {"and": "min", "or": "max"}


@dataclass(frozen=True)
class Recurrence:
    """`state` becomes `step`: `op` of it and something else, or `slope` times it plus something."""

    state: Var
    step: Expr
    op: str
    slope: Expr | None = None

    @property
    def identity(self) -> Summary:
        dtype = self.state.dtype
        if self.op in ("min", "max"):
            return (identity("min" if self.op == "min" else "max", dtype),)
        if self.op != "add":
            return (build.const(math.nan, dtype),)
        return (build.const(0, dtype), build.const(1, dtype))[: 1 + (self.slope is not None)]

    @property
    def drifts(self) -> bool:
        """Whether it is a sum of floats, which one running total would round too often."""
        return self.op == "add" and self.slope is None and self.state.dtype.is_float

    def then(self, first: Summary, second: Summary) -> Summary:
        """The two stretches as one. A product of finite slopes may overflow, and must still leave 0 alone."""
        dtype = first[0].dtype
        if self.slope is None:
            return (build.cast(build.op(self.op, *(build.cast(s[0], dtype.wide) for s in (first, second))), dtype),)
        scaled = build.mul(second[1], first[0])
        if dtype.is_float:
            scaled = build.select(build.eq(first[0], 0), 0, scaled)
        return (build.add(scaled, second[0]), *(product(slope, second[1]) for slope in first[1:]))


def product(a: Expr, b: Expr) -> Expr:
    """Of slopes. A slope that really is infinite or NaN has left its mark on the other half of the summary."""
    if not a.dtype.is_float:
        return build.mul(a, b)
    return build.select(build.op("or", build.eq(a, 0), build.eq(b, 0)), 0, build.mul(a, b))


def recurrence(state: Var, step: Expr) -> Recurrence | None:
    """`None` unless the step may be regrouped. It must not depend on any other state."""
    dtype = state.dtype
    ops: dict[Expr, set[str]] = {state: set()}  # for each node that depends on the state, what has been done to it
    slopes: dict[Expr, Expr] = {state: build.const(1, dtype)}
    for node in walk.nodes(step, children=_operands):
        moving = [child for child in _operands(node) if child in ops]
        if not moving:
            continue
        done = set().union(*(ops[child] for child in moving))
        slope = slopes[moving[0]]
        match node:
            case Select() if (plain := _unguarded(node)) is not None:
                slope = slopes[plain]
            case Select(condition, then, otherwise) if condition not in ops and len(moving) == 2:
                slope = build.select(condition, slopes[then], slopes[otherwise])
            case Cast(value) if value.dtype.is_float and node.dtype.is_float and node.dtype in (dtype, dtype.wide):
                done.add("round")
            case Op("add" | "sub" | "neg" as name, args) if len(moving) == 1 and slope.dtype is node.dtype:
                done.add("add")
                slope = build.op("neg", slope) if name != "add" and args[-1] in ops else slope
            case Op("mul" | "fma", (a, b, *_)) if len(moving) == 1 and slope.dtype is node.dtype:
                done.add("add")
                slope = build.mul(b, slope) if a in ops else build.mul(a, slope) if b in ops else slope
            case Op(name) if len(moving) == 1 and name in (names := _EXTREMES | (_LOGICAL if dtype is BOOL else {})):
                done.add(names[name])
            case _:
                return None
        ops[node], slopes[node] = done, slope
    kinds = ops.get(step, set())
    if len(kinds - {"round"}) != 1 or kinds == {"add", "round"}:  # rounding commutes only with the extremes
        return None
    (op,) = kinds - {"round"}
    return Recurrence(state, step, op, None if slopes[step] is build.const(1, dtype) else slopes[step])


def _unguarded(node: Expr) -> Expr | None:
    """The product in `x == 0 && isnan(x * a) ? 0 : x * a`, which is how a gradient multiplies."""
    match node:
        case Select(condition, zero, Op("mul", factors) as plain) if zero is build.const(0, node.dtype):
            if any(condition is build.both(build.eq(x, 0), Op("isnan", (plain,))) for x in factors):
                return plain
    return None


def _operands(node: Expr) -> Sequence[Expr]:
    plain = _unguarded(node)
    return node.children if plain is None else (plain,)


@dataclass(frozen=True)
class Scan:
    """For each point of `columns`, the states start at `initial` and step through `range`.

    Each step stores `outputs`, which are in terms of the states before it, and the last one also `finals`.
    """

    columns: tuple[Var, ...]
    range: Range
    recurrences: tuple[Recurrence, ...]
    initial: tuple[Expr, ...]
    outputs: tuple[Output, ...]
    finals: tuple[Output, ...]
    origins: tuple[Origin, ...]
    before: tuple[Kernel, ...] = ()  # what has to run first

    @property
    def length(self) -> Expr:
        return build.op("max", build.sub(self.range.hi, self.range.lo), 0)

    @property
    def likely_length(self) -> int:
        """A length that comes at launch with no bounds is taken to be that of the axes that the loop runs along."""
        is_bounded = all(v.within for v in walk.variables(self.range.lo, self.range.hi))
        along = [n for a in self.accesses for s, n in zip(a.subscripts, a.tensor.shape) if self.moves(s)]
        return min(costs.likely_length(self.range) if is_bounded else volume([self.range]), max(along, default=1 << 16))

    @property
    def accesses(self) -> list[Load]:
        """Those that move with the loop, the largest first."""
        roots = [*(r.step for r in self.recurrences), *(e for o in self.outputs for e in o.expressions)]
        found = [*(o.written for o in self.outputs), *walk.loads(*roots)]
        return sorted(filter(self.moves, found), key=lambda access: -access.tensor.size)

    def moves(self, e: Expr) -> bool:
        return walk.mentions(e, [self.range.index])


def recognise(kernel: Kernel) -> Scan | None:
    *starts, loop = kernel.phases
    if not isinstance(loop, Loop) or volume([loop.range]) < SHORTEST or not all(isinstance(s, Map) for s in starts):
        return None
    if loop.flag:  # its limit may be far beyond its end
        return None
    states = {c: Var(c.current.name, c.current.dtype) for c in loop.carries if c.current.size == kernel.points}
    values: dict[Tensor, Expr] = {c.current: state for c, state in states.items()}
    outputs = _evaluated(kernel, loop, values)
    if not states or outputs is None or not all(_is_written_once(loop, o, outputs, values) for o in outputs):
        return None
    recurrences = [recurrence(state, values[c.next]) for c, state in states.items()]
    found = tuple(r for r in recurrences if r and {*walk.variables(r.step)} & {*states.values()} == {r.state})
    certain = [*(r.step for r in found), *(o.value for o in outputs if o.predicate is build.TRUE)]
    reached = set(walk.nodes(*certain, children=walk.always_evaluated))
    if len(found) < len(states) or any(value.checked and value not in reached for value in values.values()):
        return None

    writers = {s.target: s for s in statements([loop]) if isinstance(s, Update)}
    makers = {s.target: s for s in statements(starts)}
    overwritten = {c.initial for c in loop.carries}
    shared = {tensor for s in starts for tensor in reads(s)}
    runs = loop.range.lo.bounds[1] < loop.range.hi.bounds[0]

    def start(carry: Carry) -> Expr:
        maker = makers.get(carry.initial)
        if maker and runs and carry.initial not in shared and overwritten.isdisjoint(reads(maker)):
            return makers.pop(carry.initial).value
        return build.load(carry.initial, writers[carry.next].subscripts)

    initial = tuple(map(start, states))
    finals = tuple(
        Output.of(c.final, writers[c.next].subscripts, values[c.next], loop.origin)
        for c in states
        if c.final in kernel.stored
    )
    before = (Kernel(tuple(a for a in s.axes if a.extent > 1), (s,), frozenset({s.target})) for s in makers.values())
    told = tuple(origins(statements([loop])))
    return Scan(kernel.outer, loop.range, found, initial, tuple(outputs), finals, told, tuple(before))


def _evaluated(kernel: Kernel, loop: Loop, values: dict[Tensor, Expr]) -> list[Output] | None:
    """Adds what each point computes in a step to `values`, and returns its other stores."""
    outputs = []
    for step in loop.body:
        if not isinstance(step, Map | Update) or kernel.output(step).ranges:
            return None
        if any(load.checked and load.tensor in values for load in walk.loads(*step.expressions)):
            return None
        s = step.rewritten(lambda e: values.get(e.tensor) if isinstance(e, Load) else None)
        if isinstance(s, Map):
            values[s.target] = s.value
        elif s.base in values:
            old = values[s.base]
            values[s.target] = build.select(s.predicate, build.op(s.op, old, s.value) if s.op else s.value, old)
        elif s.op:
            value = build.op(s.op, build.load(s.base, s.subscripts), s.value)
            outputs.append(kernel.output(replace(s, op=None, value=value)))
        else:
            outputs.append(kernel.output(s))
    return outputs


def _is_written_once(loop: Loop, output: Output, outputs: Sequence[Output], values: dict[Tensor, Expr]) -> bool:
    """Whether each step has an element of its own, and no other step looks at it."""
    update, index = output.statement, loop.range.index
    assert isinstance(update, Update)
    if not any((c.current, c.next) == (update.base, update.target) for c in loop.carries):
        return False
    loads = walk.loads(*values.values(), *(e for o in outputs for e in o.expressions))
    if any(e.tensor is update.target or (e.tensor is update.base and e.subscripts != update.subscripts) for e in loads):
        return False
    forms = [build.linear(s).terms for s in update.subscripts if not walk.reads_or_checks(s)]
    states = [value for value in values.values() if isinstance(value, Var)]
    return any(index in f and not any(t is not index and walk.mentions(t, [index, *states]) for t in f) for f in forms)
