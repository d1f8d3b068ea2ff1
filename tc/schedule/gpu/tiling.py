"""Cuts a kernel's outer points into the small tiles that a thread keeps in registers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tc.ir import build
from tc.ir.expr import Expr, Load, Var, extent
from tc.schedule.emitter import Point
from tc.schedule.gpu.accesses import coordinates, distinct_elements
from tc.schedule.memory import Memory

_LONGEST_SIDE = 8
_WORTHWHILE = 0.93  # a larger tile has to bring the loads for each point down to this share
_MOST_LOADS = 200  # more would not be tried, and would not fit in registers
_MOST_WORDS = 100


@dataclass(frozen=True)
class Tiling:
    """A tile is a `box` whose sides divide the axes, or else a `run` of flat positions that may cross rows."""

    axes: tuple[Var, ...]  # slowest first
    box: tuple[int, ...]
    run: int = 1

    @classmethod
    def of(cls, axes: Sequence[Var], run: int = 1) -> Tiling:
        ones = (1,) * len(axes)
        if axes and axes[-1].extent % run == 0:
            return cls(tuple(axes), (*ones[1:], run))
        return cls(tuple(axes), ones, run)

    @property
    def size(self) -> int:
        return math.prod(self.box) * self.run

    @property
    def count(self) -> int:
        return extent(self.axes) // self.size

    def points(self, tile: Expr) -> list[Point]:
        if self.run > 1:
            return [coordinates(build.add(build.mul(tile, self.run), lane), self.axes) for lane in range(self.run)]
        corner = build.unflatten(tile, [a.extent // side for a, side in zip(self.axes, self.box)])
        return [
            {a: build.add(build.mul(at, side), step) for a, at, side, step in zip(self.axes, corner, self.box, steps)}
            for steps in itertools.product(*map(range, self.box))
        ]

    def leftovers(self) -> list[Point]:
        """The last few points, which make no whole run."""
        total = extent(self.axes)
        return [coordinates(build.const(position), self.axes) for position in range(self.count * self.size, total)]

    def grown(
        self, memory: Memory, loads: Sequence[Load], window: Mapping[Var, int], most: int, fixed: Sequence[Var]
    ) -> Tiling:
        """Enlarged, up to `most` points, while they share enough loads. The `fixed` axes stay as they are.

        `window` is the part of a reduction that is unrolled.
        """
        if self.run > 1 or len(loads) > _MOST_LOADS:
            return self

        def elements(tiling: Tiling) -> int:
            return distinct_elements(memory, loads, {**window, **dict(zip(tiling.axes, tiling.box))})

        room = _MOST_WORDS * (1 if any(load.dtype.bytes > 2 for load in loads) else 2)
        best = self
        while True:
            larger = [
                replace(best, box=(*best.box[:n], side, *best.box[n + 1 :]))
                for n, a in enumerate(self.axes)
                if a not in fixed
                for side in [s for s in range(best.box[n] + 1, _LONGEST_SIDE + 1) if a.extent % s == 0][:1]
            ]
            costs = {t: n / t.size for t in larger if t.size <= most and (n := elements(t)) <= room}
            if not costs or min(costs.values()) >= _WORTHWHILE * elements(best) / best.size:
                return best
            best = min(costs, key=costs.__getitem__)

    def __str__(self) -> str:
        sides = [f"{side} along {a.name}" for a, side in zip(self.axes, self.box) if side > 1]
        return " by ".join(sides) or (f"{self.run} neighbours" if self.run > 1 else "1 point")
