"""Asks isl's scheduler which of a row's statements can share a loop, and in what order the loops run.

top max=! X(n)                       for n:  top
E(n) = exp(X(n) - top)       =>      for n:  E, total
total +=! E(n)                       for n:  Y
Y(n) = E(n) / total
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import islpy as isl

from tc.ir import walk
from tc.ir.expr import Expr, Var
from tc.ir.program import Map, Range, Statement, Update, volume

_ENDS: tuple[object, ...] = (isl.schedule_node_type.band, isl.schedule_node_type.leaf)


@dataclass(frozen=True)
class Nested:
    """A statement, and the loops that it needs for one outer point."""

    statement: Statement
    ranges: tuple[Range, ...]

    @property
    def indices(self) -> list[Var]:
        return [r.index for r in self.ranges]


def passes(nested: Sequence[Nested]) -> list[list[Statement]]:
    """The statements of a pass are renamed to the same indices, and read from each other only at the same point."""
    looping = [n for n in nested if n.ranges]
    groups = _Problem(nested).groups() if len(looping) > 1 else [[n] for n in nested]
    return [[_renamed(member, group[0]) for member in group] for group in groups]


def _renamed(member: Nested, first: Nested) -> Statement:
    names = dict(zip(member.indices, first.indices))
    ranges = dict(zip(member.ranges, first.ranges))
    statement = member.statement
    if isinstance(statement, Map):
        statement = replace(statement, axes=tuple(names.get(a, a) for a in statement.axes))
    else:
        statement = replace(statement, ranges=tuple(ranges.get(r, r) for r in statement.ranges))
    return statement.rewritten(given=names)


def _in_step(a: Nested, b: Nested) -> dict[Expr, Expr] | None:
    """`a`'s index for each of `b`'s, if their loops are alike."""
    if isinstance(a.statement, Update) or isinstance(b.statement, Update) or not a.ranges:
        return None
    alike = [(r.lo, r.hi) for r in a.ranges] == [(r.lo, r.hi) for r in b.ranges]
    return dict(zip(b.indices, a.indices)) if alike else None


class _Problem:
    """A statement has one virtual axis, its flat position, so the scheduler decides only order and fusion."""

    def __init__(self, nested: Sequence[Nested]) -> None:
        self.nested = nested
        self.flows: list[tuple[int, int]] = []  # each point needs the same point of the earlier statement
        self.waits: list[tuple[int, int]] = []  # each point needs all of the earlier statement
        self.shares: list[tuple[int, int]] = []  # each point reads something that the same point of the other does
        for second, later in enumerate(nested):
            for first, earlier in enumerate(nested[:second]):
                self._relate((first, second), earlier, later)

    def _relate(self, pair: tuple[int, int], earlier: Nested, later: Nested) -> None:
        names, producer = _in_step(earlier, later), earlier.statement
        loads = walk.loads(*walk.rewrite_all(later.statement.expressions, given=names))
        needed = {load for load in loads if load.tensor is producer.target}
        if needed:
            same = names and isinstance(producer, Map) and needed == {producer.element}
            (self.flows if same else self.waits).append(pair)
        elif names and not set(loads).isdisjoint(walk.loads(producer.value)):
            self.shares.append(pair)

    def groups(self) -> list[list[Nested]]:
        context = isl.Context()  # its options are its own
        context.set_schedule_outer_coincidence(1)
        context.set_schedule_max_constant_term(0)
        context.set_schedule_max_coefficient(1)

        def relation(pairs: Sequence[tuple[int, int]], index: str) -> isl.UnionMap:
            return isl.UnionMap("{" + "; ".join(f"S{a}[i] -> S{b}[{index}]" for a, b in pairs) + "}", context)

        lengths = [max(2, volume(n.ranges)) if n.ranges else 1 for n in self.nested]
        points = isl.UnionSet("{" + "; ".join(f"S{n}[i] : 0 <= i < {m}" for n, m in enumerate(lengths)) + "}", context)
        order = relation(self.flows, "i").union(relation(self.waits, "j"))
        constraints = isl.ScheduleConstraints.on_domain(points).set_validity(order).set_coincidence(order)
        schedule = constraints.set_proximity(relation(self.flows + self.shares, "i")).compute_schedule()
        return [[self.nested[n] for n in run] for band in _bands(schedule.get_root()) for run in self._runs(band)]

    def _runs(self, band: Sequence[int]) -> list[list[int]]:
        """A band is one vector loop only if its statements are in step; the scheduler may also shift or nest them."""
        together = all(_in_step(self.nested[band[0]], self.nested[n]) for n in band)
        waiting = any(a in band and b in band for a, b in self.waits)
        return [list(band)] if together and not waiting else [[n] for n in band]


def _bands(node: isl.ScheduleNode) -> Iterator[list[int]]:
    """The statements under each outermost loop, and those under none, in the order that they run."""
    if node.get_type() in _ENDS:
        sets = node.get_domain().get_set_list()
        yield sorted(int(sets.get_at(n).get_tuple_name()[1:]) for n in range(sets.n_set()))
        return
    for n in range(node.n_children()):
        yield from _bands(node.child(n))
