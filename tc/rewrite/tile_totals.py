"""Cuts a loop into independent tiles, each with its own copy of the totals that all of them add to.

for t { h(d, n) = ...                       for t { h(k, e, n) = ...
        s(n) +=! h(d, n)            =>              s(k, n) +=! h(k, e, n)
        P(t, n) = P(t, n) + s(n) }                  P'(k, t, n) = P'(k, t, n) + s(k, n) }     then P += the sum over k

A block then runs a tile through all its steps. The gradient of a scan whose weights are shared has this form.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tc.analysis import costs, loop_axes
from tc.analysis.contraction import is_contraction
from tc.analysis.loop_axes import Direction
from tc.ir import build
from tc.ir.expr import Expr, Load, Tensor, Var, axis, numbered_axes
from tc.ir.program import Carry, Loop, Map, Program, Range, Reduce, Statement, Step, Update, loops, statements, steps

_FEWEST_STEPS = 32
_FEWEST_TILES = 8
_STEP = 512  # points of a statement in a tile, which are enough for a block
_LARGEST_STEP = 8192
_LARGEST_COPIED = 1 << 20  # bytes; a larger array that is only updated keeps its shape
_SMALLEST_ROOM = 1 << 20  # bytes


def tile_totals(program: Program) -> Program:
    data = sum(t.nbytes for t in (*program.parameters, *program.outputs) if isinstance(t, Tensor))
    room = max(_SMALLEST_ROOM, data // 4)
    body = tuple(new for s in steps(program.body) for new in (_tiled(s, room) if isinstance(s, Loop) else [s]))
    return program if body == program.body else replace(program, body=body)


def _tiled(loop: Loop, room: int) -> list[Step]:
    members, nest = list(statements([loop])), list(loops([loop]))
    sums = [s for s in members if isinstance(s, Reduce)]
    if not sums or any(map(is_contraction, sums)) or any(own.flag or own.on_host for own in nest):
        return [loop]
    if max(costs.likely_length(own.range) for own in nest) < _FEWEST_STEPS:
        return [loop]
    points, tiles, cuts = max(map(costs.likely_evaluations, sums)), 1, []
    for direction in sorted(loop_axes.directions(loop), key=lambda d: d.extent * _copied_bytes(d)):
        count, each = direction.extent, _copied_bytes(direction)
        if direction.totals:
            most = min(count, room // max(1, each), points // _STEP)
            count = next((n for n in range(most, 1, -1) if direction.extent % n == 0), 1)
            cuts += [(direction, count)] * (count > 1)
        points, tiles, room = points // count, tiles * count, room - count * each
    return _Cutting(loop, cuts).steps() if cuts and tiles >= _FEWEST_TILES and points <= _LARGEST_STEP else [loop]


def _copied_bytes(direction: Direction) -> int:
    return sum(total.values[0].nbytes for total in direction.totals)


class _Cutting:
    """A total gets a first axis for each cut that it is summed across. Other values have their cut axes split."""

    def __init__(self, loop: Loop, cuts: Sequence[tuple[Direction, int]]) -> None:
        self.loop, self.cuts = loop, cuts
        self.copies: dict[Tensor, list[int]] = defaultdict(list)  # the cuts that it has an axis for
        for n, (direction, _) in enumerate(cuts):
            for tensor in (t for total in direction.totals for t in (total.sum.target, *total.values)):
                self.copies[tensor].append(n)
        defined = {s.target for s in statements([loop]) if not isinstance(s, Update)}
        self.split: dict[Tensor, dict[int, int]] = {}  # the length of a tile, along some of its axes
        self.new: dict[Tensor, Tensor] = {}
        for family in loop_axes.families(loop):
            for tensor in family:
                lengths = {d.axes[tensor]: d.extent // n for d, n in cuts if tensor in d.axes and n < d.extent}
                self.split[tensor] = {} if defined.isdisjoint(family) and tensor.nbytes > _LARGEST_COPIED else lengths
                if self.split[tensor] or self.copies[tensor]:
                    own = self.split[tensor]
                    shape = [n for k, whole in enumerate(tensor.shape) for n in _halves(whole, own.get(k))]
                    self.new[tensor] = replace(tensor, shape=(*(cuts[n][1] for n in self.copies[tensor]), *shape))

    def steps(self) -> list[Step]:
        inside = {t for own in loops([self.loop]) for c in own.carries for t in (c.current, c.final)}
        inside.update(s.target for s in statements([self.loop]))
        before = [self._entering(tensor) for tensor in self.new if tensor not in inside]
        after = [s for carry in self.loop.carries if carry.final in self.new for s in self._leaving(carry)]
        return [*before, self._step(self.loop), *after]

    def _entering(self, tensor: Tensor) -> Map:
        new = self.new[tensor]
        axes = numbered_axes(new.shape)
        if self.copies[tensor]:
            return Map(new, axes, build.const(0, new.dtype), self.loop.origin)
        rest, own = iter(axes), self.split[tensor]
        at = [
            build.add(build.mul(next(rest), own[k]), next(rest)) if k in own else next(rest)
            for k in range(len(tensor.shape))
        ]
        return Map(new, axes, build.load(tensor, at), self.loop.origin)

    def _leaving(self, carry: Carry) -> list[Statement]:
        final, origin = carry.final, self.loop.origin
        axes, tiles = numbered_axes(final.shape), {n: axis("tile", self.cuts[n][1]) for n in self.copies[final]}
        value = build.load(self.new[final], self._subscripts(final, axes, tiles))
        if not tiles:
            return [Map(final, axes, value, origin)]
        total = Reduce(replace(final), axes, "add", tuple(map(Range.of, tiles.values())), value, origin)
        return [total, Map(final, axes, build.add(build.load(carry.initial, axes), total.element), origin)]

    def _subscripts(self, tensor: Tensor, old: Sequence[Expr], tiles: Mapping[int, Var]) -> tuple[Expr, ...]:
        own = self.split[tensor]
        parts = ((build.div(at, own[k]), build.mod(at, own[k])) if k in own else (at,) for k, at in enumerate(old))
        return *(tiles[n] for n in self.copies[tensor]), *(at for part in parts for at in part)

    def _step(self, step: Step) -> Step:
        if isinstance(step, Loop):
            carries = (Carry(*(self.new.get(t, t) for t in vars(carry).values())) for carry in step.carries)
            return replace(step, carries=tuple(carries), body=tuple(map(self._step, steps(step.body))))
        tiles: dict[int, Var] = {}
        parts: dict[Var, tuple[Var, ...]] = {}
        given: dict[Expr, Expr] = {}
        for n, (direction, count) in enumerate(self.cuts):
            index = direction.indices.get(step)
            tiles[n] = index if index and count == direction.extent else axis("tile", count)
            if index and count < direction.extent:
                parts[index] = tiles[n], (within := axis(index.name, direction.extent // count))
                given[index] = build.add(build.mul(tiles[n], within.extent), within)

        def moved(node: Expr) -> Expr | None:
            if not isinstance(node, Load) or node.tensor not in self.new:
                return None
            return build.load(self.new[node.tensor], self._subscripts(node.tensor, node.subscripts, tiles))

        old, step = step.target, step.rewritten(moved, given)
        target, leading = self.new.get(old, old), [tiles[n] for n in self.copies[old]]
        ranges = [] if isinstance(step, Map) else list(step.ranges)
        ranges = [new for r in ranges for new in ([*map(Range.of, parts[r.index])] if r.index in parts else [r])]
        ranges = [r for r in ranges if r.index not in leading]
        if isinstance(step, Update):
            subscripts, base = self._subscripts(old, step.subscripts, tiles), self.new.get(step.base, step.base)
            return replace(
                step, target=target, base=base, ranges=(*map(Range.of, leading), *ranges), subscripts=subscripts
            )
        axes = (*leading, *(part for a in step.axes for part in parts.get(a, (a,))))
        if isinstance(step, Reduce) and ranges:
            return replace(step, target=target, axes=axes, ranges=tuple(ranges))
        return Map(target, axes, step.value, step.origin, step.absorbed, step.needed)


def _halves(length: int, tile: int | None) -> tuple[int, ...]:
    return (length // tile, tile) if tile else (length,)
