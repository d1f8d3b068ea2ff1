"""A kernel as passes of reductions and then stores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tc.diagnostics import Origin
from tc.ir import walk
from tc.ir.expr import Expr, Load, Var, extent
from tc.ir.kernel import Output
from tc.ir.program import bounds_of
from tc.schedule.monoids import Monoid, running


@dataclass(frozen=True)
class Work:
    outer: tuple[Var, ...]
    monoids: tuple[Monoid, ...]
    outputs: tuple[Output, ...]
    origins: tuple[Origin, ...]  # of the statements that are not reductions

    @property
    def points(self) -> int:
        return extent(self.outer)

    @cached_property
    def passes(self) -> list[list[Monoid]]:
        """Monoids in groups that each share one sweep: those over equal ranges that do not wait for each other."""
        passes: list[list[Monoid]] = []
        for monoid in self.monoids:
            needs = set(walk.tensors(*monoid.terms, *bounds_of(monoid.ranges)))
            last = passes[-1] if passes else []
            if (
                last
                and constant_lengths(last[0]) == constant_lengths(monoid) != ()
                and all(needs.isdisjoint(m.targets) for m in last)
            ):
                last.append(monoid)
            else:
                passes.append([monoid])
        return passes

    def running(self) -> Work:
        """In as few passes as can be, at the price of more arithmetic."""
        return replace(self, monoids=tuple(running([r for monoid in self.monoids for r in monoid.reductions])))

    def reads(self, *roots: Expr) -> list[Load]:
        """The loads that go to memory."""
        own = {target for monoid in self.monoids for target in monoid.targets}
        return [load for load in walk.loads(*roots) if load.tensor not in own]

    @cached_property
    def streamed(self) -> list[Load]:
        """What the reductions read as they go."""
        indices = {r.index for monoid in self.monoids for r in monoid.ranges}
        loads = self.reads(*(term for monoid in self.monoids for term in monoid.terms))
        return [load for load in loads if walk.mentions(load, indices)]

    def accesses(self, outputs: Sequence[Output]) -> list[Load]:
        """What the outputs write, and then what they read."""
        written = [output.written for output in outputs]
        return written + self.reads(*(e for output in outputs for e in output.expressions))


def constant_lengths(monoid: Monoid) -> tuple[int, ...]:
    """Empty unless every range is constant."""
    return tuple(r.index.extent for r in monoid.ranges) if all(r.constant for r in monoid.ranges) else ()
