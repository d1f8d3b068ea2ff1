"""Split reduction (rfactor, split-K): long reductions with few results are cut into parts, which become outer axes.

The device says how many parts it wants. A second kernel merges them in a fixed order, and does all the rest. The parts
of a range that is not constant share out what is live.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from tc.analysis import bounds, costs
from tc.analysis.splitting import can_split
from tc.ir import build, walk
from tc.ir.expr import Expr, Load, Tensor, Var, axis, extents
from tc.ir.kernel import Kernel, Output, Split
from tc.ir.program import Centred, Map, Range, Reduce, Rescaled, Statement, Update, identity
from tc.rewrite.device import Device

_FEW_POINTS = 32  # with fewer, the merging threads lie along the parts, which should then be neighbours in memory
_EVEN_ENOUGH = 4  # steps in each part, so that a short last one costs little


def split_reductions(kernel: Kernel, device: Device) -> list[Kernel]:
    wanted = device.split(kernel) if can_split(kernel) else None
    cuts = _cuts(kernel.reductions[0].ranges, wanted) if wanted else {}
    if not wanted or not cuts:
        return [kernel]
    marked = (replace(s, operands=wanted.operands or s.operands) if isinstance(s, Reduce) else s for s in kernel.phases)
    return split_by(replace(kernel, phases=tuple(marked)), cuts)


class Cut(Protocol):
    @property
    def part(self) -> Var: ...

    def apply(self, over: Range) -> tuple[list[Range], Expr]:
        """The range of one part, unless that is one term, and what stands for the index."""


def split_by(kernel: Kernel, cuts: Mapping[int, Cut]) -> list[Kernel]:
    """`cuts` are by the position of the range."""
    reductions, outputs = kernel.substituted()
    is_wide = any(output.ranges for output in outputs)
    splitting = _Splitting(kernel, cuts, parts_last=is_wide or kernel.points < _FEW_POINTS)
    merges = {r.target: splitting.merge(r) for r in reductions}
    first = Kernel((*splitting.parts, *kernel.outer), tuple(splitting.phases), frozenset(splitting.stored))
    if is_wide:
        return [first, _in_pieces(kernel, [s for merge in merges.values() for s in merge], outputs, splitting.count)]
    phases = (new for s in kernel.statements for new in merges.get(s.target, [s]))
    return [first, replace(kernel, phases=tuple(phases))]


@dataclass(frozen=True)
class _Cut:
    part: Var
    unit: int

    def apply(self, over: Range) -> tuple[list[Range], Expr]:
        least, most = over.index.bounds
        # A triangle is cut where its box is: parts that differed from row to row could share no tile.
        is_boxed = any(v.within for v in walk.variables(over.lo, over.hi)) and not walk.loads(over.lo, over.hi)
        is_boxed &= 0 <= least <= most < 1 << 31
        start, end = (build.const(least), build.const(most + 1)) if is_boxed else (over.lo, over.hi)
        steps = build.div_up(build.op("max", build.sub(end, start), 0), self.part.extent * self.unit)
        size = build.mul(steps, self.unit)
        lo = build.add(start, build.mul(self.part, size))
        if is_boxed:
            ends = build.op("max", lo, over.lo), build.op("min", build.add(lo, size), over.hi)
            return [Range(over.index, *ends)], over.index
        if over.constant and (length := size.bounds[0]) * self.part.extent == over.index.extent:
            own = axis(over.index.name, length)
            return [Range.of(own)] * (length > 1), build.add(lo, build.subscript(own))
        if over.constant:
            return [Range(over.index, lo, build.op("min", build.add(lo, size), over.hi))], over.index
        return [Range(over.index, lo, build.add(lo, build.op("min", build.sub(over.hi, lo), size)))], over.index


def _cuts(ranges: Sequence[Range], wanted: Split) -> dict[int, _Cut]:
    """By position. Slow ranges are cut first, so that a part stays together in memory."""
    units = {n: wanted.unit if n == wanted.order[-1] else 1 for n in wanted.order}
    steps = {n: -(-costs.likely_length(ranges[n]) // units[n]) for n in wanted.order}

    def equal_parts(n: int, most: int) -> int | None:
        least = -(-most * (wanted.fewest or wanted.parts) // wanted.parts)
        counts = range(most, max(least, 2) - 1, -1) if ranges[n].constant else ()
        return next((count for count in counts if ranges[n].index.extent % (count * units[n]) == 0), None)

    cuts: dict[int, _Cut] = {}
    most = wanted.parts
    for place, n in enumerate(wanted.order):
        if most < 2:
            break
        others = wanted.order[place + 1 :] if steps[n] < _EVEN_ENOUGH * most else ()
        equal = [(k, count) for k in (n, *others) if (count := equal_parts(k, most))]
        if equal:
            return cuts | {equal[0][0]: _Cut(axis("part", equal[0][1]), units[equal[0][0]])}
        count = -(-steps[n] // -(-steps[n] // most)) if steps[n] else 1
        if count > 1:
            cuts[n] = _Cut(axis("part", count), units[n])
        most = most // count if count == steps[n] else 1
    return cuts


class _Splitting:
    def __init__(self, kernel: Kernel, cuts: Mapping[int, Cut], parts_last: bool) -> None:
        self.cuts, self.parts = cuts, tuple(cut.part for cut in cuts.values())
        self.count = math.prod(extents(self.parts))
        self.axes = (*kernel.outer, *self.parts) if parts_last else (*self.parts, *kernel.outer)
        self.phases: list[Statement] = []
        self.stored: set[Tensor] = set()
        self.partials: dict[Tensor, Expr] = {}

    def _part(self, whole: Reduce) -> Reduce:
        """The reduction over one part."""
        ranges: list[Range] = []
        given: dict[Expr, Expr] = {}
        for position, over in enumerate(whole.ranges):
            own, index = self.cuts[position].apply(over) if position in self.cuts else ([over], over.index)
            ranges += own
            given.update({over.index: index} if index is not over.index else {})
        target = Tensor(f"{whole.target.name}_parts", whole.target.dtype, extents(self.axes))
        moved = whole.rewritten(given=given)
        return replace(
            moved, target=target, axes=self.axes, ranges=tuple(ranges or [Range.of(axis("k", 1))]), needed=build.TRUE
        )

    def _keep(self, part: Reduce) -> Expr:
        self.phases.append(part)
        self.stored.add(part.target)
        return part.element

    def merge(self, whole: Reduce) -> list[Statement]:
        """Adds the reduction's parts to the first kernel, and returns what stands for it in the second."""
        part = self._part(whole)
        merged = replace(whole, ranges=tuple(map(Range.of, self.parts)), online=None)
        if whole.gives_position:
            return self._position(whole, part, merged)
        if isinstance(part.online, Rescaled):
            return _scaled(replace(merged, value=self._rescaled(part, part.online)), part.online.scale)
        if isinstance(part.online, Centred):
            value, scale = self._centred(part, part.online), part.online.scale
            return _scaled(replace(merged, value=value), build.select(bounds.has_terms(whole.ranges), scale, 0))
        self.partials[whole.target] = self._keep(part)
        return [replace(merged, value=part.element)]

    def _position(self, whole: Reduce, part: Reduce, merged: Reduce) -> list[Statement]:
        """The first part that has the extreme has its first position.

        If the extreme is the identity, that part may be empty; but then the first term of all has it too.
        """
        extreme = replace(part.target, dtype=part.value.dtype)
        values = self._keep(replace(part, target=extreme, op="min" if whole.op == "argmin" else "max"))
        best = replace(merged, target=replace(whole.target), value=values)
        winner = build.op("min", build.op("max", best.element, 0), self.count - 1)
        found = walk.substitute(self._keep(part), {self.parts[0]: winner})
        own, index = self.cuts[0].apply(whole.ranges[0])
        value = walk.substitute(index, {self.parts[0]: winner, **{r.index: found for r in own}})
        if not (over := whole.ranges[0]).constant:
            first = build.select(bounds.has_terms([over]), walk.rewrite(over.lo, walk.unchecked), -1)
            won = walk.substitute(values, {self.parts[0]: winner})
            value = build.select(build.eq(won, identity(whole.op, won.dtype)), first, value)
        return [best, Map(whole.target, whole.axes, value, whole.origin, needed=whole.needed)]

    def _rescaled(self, part: Reduce, online: Rescaled) -> Expr:
        """A part's weights are taken from its own maximum, and then rescaled to that of the whole."""
        own = self.partials[online.top]
        assert isinstance(own, Load)
        weight = build.op("exp", build.mul(build.sub(online.x, own), online.rate))
        value = build.select(online.guard, build.mul(weight, online.factor), 0)
        unscaled = replace(online, top=own.tensor, scale=build.const(1, value.dtype))
        total = self._keep(replace(part, value=value, online=unscaled))
        top = next(s for s in walk.loads(part.value) if s.tensor is online.top)
        rescaled = build.mul(total, build.op("exp", build.mul(build.sub(own, top), online.rate)))
        # A part with only -inf has a sum of NaN, which counts only if the whole has nothing else.
        return build.select(build.eq(own, -math.inf), build.select(build.eq(top, -math.inf), total, 0), rescaled)

    def _centred(self, part: Reduce, online: Centred) -> Expr:
        """A part's squares are taken about its own mean."""
        lengths = (build.op("max", build.sub(r.hi, r.lo), 0) for r in part.ranges)
        count = build.cast(walk.rewrite(functools.reduce(build.mul, lengths), walk.unchecked), online.x.dtype)
        total = self._keep(replace(part, target=replace(part.target), value=online.x, online=None))
        mean = build.div(total, build.op("fmax", count, 1))
        deviation, gap = build.sub(online.x, mean), build.sub(mean, online.centre)
        centred = Centred(online.x, mean, build.const(1, mean.dtype))
        squares = self._keep(replace(part, value=build.mul(deviation, deviation), online=centred))
        return build.select(build.lt(0, count), build.add(squares, build.mul(build.mul(gap, count), gap)), 0)


def _scaled(total: Reduce, scale: Expr) -> list[Statement]:
    unscaled = replace(total, target=replace(total.target))
    return [
        unscaled,
        Map(total.target, total.axes, build.mul(unscaled.element, scale), total.origin, needed=total.needed),
    ]


def _in_pieces(kernel: Kernel, merges: Sequence[Statement], outputs: Sequence[Output], count: int) -> Kernel:
    """A second kernel that writes whole rows. Each piece of a row merges the parts for itself, which saves a launch."""
    piece = axis("piece", count)
    axes = (*kernel.outer, piece)
    own = {s.target: replace(s.target, shape=extents(axes)) for s in merges}

    def rule(node: Expr) -> Expr | None:
        return build.load(own[node.tensor], axes) if isinstance(node, Load) and node.tensor in own else None

    def stores() -> Iterator[Statement]:
        for output in outputs:
            ranges, inside = list(output.ranges), build.eq(piece, 0)
            if ranges:
                index = ranges[0].index
                size = 16 * -(-index.extent // (16 * count))
                ranges[0] = Range.of(axis(index.name, size))
                position = build.add(build.mul(piece, size), ranges[0].index)
                output, inside = output.at({index: position}), build.lt(position, index.extent)
            whole = output.statement
            base, over = whole.base if isinstance(whole, Update) else whole.target, (*map(Range.of, axes), *ranges)
            predicate = build.both(inside, output.predicate)
            yield Update(whole.target, base, over, output.subscripts, output.value, whole.origin, predicate)

    phases = [*(replace(s, target=own[s.target], axes=axes) for s in merges if not isinstance(s, Update)), *stores()]
    return replace(kernel, outer=axes, phases=tuple(s.rewritten(rule) for s in phases))
