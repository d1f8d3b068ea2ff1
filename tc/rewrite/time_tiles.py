"""Time tiling: writes out the steps of a stencil loop several at a time, as pipelines that run on overlapped tiles.

for t { U = f(U) }        =>        for t by 2 * k { V = f(...f(U))   U = f(...f(V)) }

The two halves take turns in two buffers, so nothing is copied back. Where tiles do not pay, k is 1.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tc.analysis import overlap, stencils
from tc.ir import build, walk
from tc.ir.expr import Expr, Tensor, axis, numbered_axes
from tc.ir.program import (
    Carry,
    Loop,
    Map,
    Node,
    Program,
    Range,
    Reduce,
    Statement,
    Step,
    Update,
    copied,
    statements,
    steps,
    volume,
)
from tc.rewrite.device import Device

_DEPTHS = (2, 3, 4, 5, 6, 8, 12)
_MOST_STAGES = 14  # in one half, which bounds the time to compile it
_SMALLEST_BYTES = 64 << 10  # a smaller state fits one block, or the first cache
_GAIN = 0.9  # more code has to bring the cost down to this share
_LIKELY_STEPS = 40  # of a count that comes at launch

State = Mapping[Tensor, Tensor]  # for each carried value's `current`, what holds it now


def tile_time(program: Program, device: Device) -> Program:
    body = tuple(_region(program.body, device)) if device.options.fuse else program.body
    return program if list(statements(body)) == list(statements(program.body)) else replace(program, body=body)


def _region(body: Iterable[Node], device: Device) -> Iterator[Step]:
    for step in steps(body):
        if not isinstance(step, Loop):
            yield step
        elif (stepping := _Stepping.of(step)) and (depth := stepping.best_depth(device)):
            yield from stepping.tiled(depth)
        else:
            yield replace(step, body=tuple(_region(step.body, device)))


def _as_map(update: Update) -> Map | None:
    """An update of a box, as a definition of all of its target."""
    names = [v.name for s in update.subscripts for v in [*walk.variables(s), axis("i", 1)][:1]]
    axes = tuple(map(axis, names, update.target.shape))
    solved: dict[Expr, Expr] = {}
    conditions = []
    for subscript, position in zip(update.subscripts, map(build.subscript, axes)):
        moving = [index for index in update.axes if walk.mentions(subscript, [index])]
        if not moving:
            conditions.append(build.eq(position, subscript))
            continue
        offset = build.known(build.sub(subscript, moving[0]))
        if offset is None or moving[0] in solved:
            return None
        solved[moving[0]] = build.sub(position, offset)
        conditions += build.within(position, offset, offset + moving[0].extent)
    if len(solved) < len(update.ranges):
        return None
    old = build.load(update.base, axes)
    value, predicate = walk.rewrite_all([update.value, update.predicate], given=solved)
    value = build.select(
        build.both(*conditions, predicate), build.op(update.op, old, value) if update.op else value, old
    )
    return Map(update.target, axes, value, update.origin, update.absorbed)


@dataclass(frozen=True)
class _Stepping:
    loop: Loop
    body: Sequence[Map | Reduce]
    bases: Mapping[Tensor, Tensor]  # of those that were updates

    @classmethod
    def of(cls, loop: Loop) -> _Stepping | None:
        members = list(statements([loop]))
        updates = [s for s in members if isinstance(s, Update)]
        fields = [carry.current for carry in loop.carries]
        if len(members) != len(loop.body) or any(isinstance(step, Loop) for step in loop.body):
            return None
        if loop.flag or volume([loop.range]) < 2 or sum(t.nbytes for t in fields) < _SMALLEST_BYTES:
            return None
        # A table that gains a row in each step is no field.
        if not all(any(u.target.shape == t.shape and 2 * volume(u.ranges) > t.size for u in updates) for t in fields):
            return None
        found = [_as_map(s) if isinstance(s, Update) else s for s in members]
        body = [s for s in found if s and stencils.is_stage(s)]
        return cls(loop, body, {u.target: u.base for u in updates}) if len(body) == len(members) else None

    def steps(self, state: State, first: Expr, count: int, known: int = 0) -> tuple[list[Statement], State]:
        """`count` steps from `first`. The first `known` surely run; any other past the loop's end changes nothing."""
        made: list[Statement] = []
        for n in range(count):
            time, now = build.add(first, n), dict(state)
            runs = build.TRUE if n < known else build.lt(time, self.loop.range.hi)
            for s in self.body:
                new = replace(s.rewritten(walk.loading(now), {self.loop.range.index: time}), target=replace(s.target))
                if base := self.bases.get(s.target):
                    new = replace(new, value=build.select(runs, new.value, build.load(now.get(base, base), s.axes)))
                elif walk.mentions(s.value, [self.loop.range.index]):
                    new = replace(new, value=build.select(runs, new.value, 0))
                now[s.target] = copied(new) or new.target
                made += [] if copied(new) else [new]
            state = {carry.current: now[carry.next] for carry in self.loop.carries}
        return made, state

    @property
    def length(self) -> int | None:
        return build.known(build.sub(self.loop.range.hi, self.loop.range.lo))

    def best_depth(self, device: Device) -> int | None:
        """The steps in each half, or `None` if the loop is best left as it is."""
        start, target = {carry.current: carry.current for carry in self.loop.carries}, device.target
        costs: dict[int, float] = {}
        for depth in _DEPTHS:
            made, state = self.steps(start, self.loop.range.index, depth, depth)
            if depth > 2 and 2 * depth > volume([self.loop.range]):
                break
            if not (pipeline := stencils.recognise(made, set(state.values()))):
                break
            if depth == 2:
                costs[1] = overlap.apart(made, target) / 2
            if (depth > 2 and len(pipeline.stages) > _MOST_STAGES) or not (tiles := overlap.choose(pipeline, target)):
                break
            costs[depth] = tiles.cost
        length = self.length or _LIKELY_STEPS

        def total(depth: int) -> float:
            rounds = -(-length // (2 * depth)) if self.length else length / (2 * depth) + 0.5
            return 2 * rounds * costs[depth]

        best = next((depth for depth in costs if _GAIN * total(depth) <= min(map(total, costs))), None)
        return best if best and total(best) < _GAIN * length * overlap.apart(self._plain(), target) else None

    def _plain(self) -> list[Statement]:
        """One step of the loop as it stands, with a copy for each update that reads its own neighbours."""
        members = list(statements([self.loop]))
        updates = [s for s in members if isinstance(s, Update)]
        shifted = (
            u for u in updates if any(e.tensor is u.base and e.subscripts != u.subscripts for e in walk.loads(u.value))
        )
        return [*members, *(self._copy(u.target) for u in shifted)]

    def tiled(self, depth: int) -> Iterator[Step]:
        loop, period = self.loop, 2 * depth
        if self.length:
            over = Range.of(axis(loop.range.index.name, -(-self.length // period)))
            first, due = build.add(loop.range.lo, build.mul(over.index, period)), build.TRUE
        else:  # a host cannot divide a bound, but it may skip the iterations that do nothing
            over, first, due = loop.range, loop.range.index, loop.range.every(period)
        start = {carry.current: carry.current for carry in loop.carries}
        carries = list(loop.carries)
        if depth == 1:
            body, state = self.steps(start, first, 2, 1)
            body = self._in_place(body, state, due)
        else:
            body, state = self.steps(start, first, depth, 1)
            spares = {c.current: Carry(*(replace(c.current) for _ in range(4))) for c in carries}
            for field, spare in spares.items():
                yield Map(spare.initial, numbered_axes(field.shape), build.const(0, field.dtype), loop.origin)
                body.append(_stored(spare, self._copy(state[field]), due))
            second, state = self.steps({t: spare.next for t, spare in spares.items()}, build.add(first, depth), depth)
            body += [*second, *(_stored(carry, self._copy(state[carry.current]), due) for carry in carries)]
            carries += spares.values()
        yield Loop(over, tuple(carries), tuple(body), loop.origin)

    def _copy(self, field: Tensor) -> Map:
        named = next((s.axes for s in self.body if s.target.shape == field.shape), numbered_axes(field.shape))
        return Map(field, named, build.load(field, named), self.loop.origin)

    def _in_place(self, made: Sequence[Statement], state: State, due: Expr) -> list[Statement]:
        """The statement that makes a field's last value writes it where the field began."""
        waiting, body = list(self.loop.carries), []
        renamed: dict[Tensor, Tensor] = {}
        for s in (s.rewritten(walk.loading(renamed)) for s in made):
            carry = next((c for c in waiting if state[c.current] is s.target), None)
            if carry and isinstance(s, Map):
                waiting.remove(carry)
                renamed[s.target] = carry.next
                s = _stored(carry, s, due)
            body.append(s)
        return body + [_stored(c, self._copy(renamed.get(state[c.current], state[c.current])), due) for c in waiting]


def _stored(carry: Carry, value: Map, due: Expr) -> Update:
    ranges = tuple(Range.of(a) for a in value.axes if a.extent != 1)
    subscripts = tuple(map(build.subscript, value.axes))
    return Update(carry.next, carry.current, ranges, subscripts, value.value, value.origin, due, None, value.absorbed)
