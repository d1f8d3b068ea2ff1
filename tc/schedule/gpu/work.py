"""A kernel as passes of reductions and then stores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tc.analysis.monoids import Monoid, monoid_of, online
from tc.diagnostics import Origin
from tc.ir import walk
from tc.ir.expr import Expr, Load, Var, extent
from tc.ir.kernel import Kernel, Output
from tc.ir.program import bounds_of, origins


@dataclass(frozen=True)
class Work:
    outer: tuple[Var, ...]
    monoids: tuple[Monoid, ...]
    outputs: tuple[Output, ...]
    origins: tuple[Origin, ...]  # of the statements that are not reductions
    needed: tuple[Expr, ...]  # as for a `Kernel`

    @classmethod
    def of(cls, kernel: Kernel) -> Work | None:
        if kernel.has_loop or any(map(kernel.inner, kernel.reductions)):
            return None
        reductions, outputs = kernel.substituted()
        monoids, sources = tuple(map(monoid_of, reductions)), tuple(origins(kernel.maps_and_updates))
        return cls(kernel.outer, monoids, tuple(outputs), sources, tuple(kernel.needed))

    @property
    def points(self) -> int:
        return extent(self.outer)

    @cached_property
    def indices(self) -> set[Var]:
        """Those that run along a row."""
        ranges = (*(monoid.ranges for monoid in self.monoids), *(output.ranges for output in self.outputs))
        return {r.index for own in ranges for r in own}

    @cached_property
    def passes(self) -> list[list[Monoid]]:
        """Monoids in groups that each share one sweep: those over equal ranges that do not wait for each other."""
        passes: list[list[Monoid]] = []
        for monoid in self.monoids:
            needs = set(walk.tensors(*monoid.terms, *bounds_of(monoid.ranges)))
            last = passes[-1] if passes else []
            if last and _in_step(last[0], monoid) and all(needs.isdisjoint(m.targets) for m in last):
                last.append(monoid)
            else:
                passes.append([monoid])
        return passes

    def online(self) -> Work:
        """In as few passes as can be, at the price of more arithmetic."""
        return replace(self, monoids=tuple(online([r for monoid in self.monoids for r in monoid.reductions])))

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


def _in_step(a: Monoid, b: Monoid) -> bool:
    """Whether one sweep can serve both."""
    simple = len(a.ranges) == 1 or a.ranges == b.ranges or all(r.constant for r in a.ranges)
    return simple and bounds_of(a.ranges) == bounds_of(b.ranges) != []
