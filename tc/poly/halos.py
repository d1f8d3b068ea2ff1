"""How far a read reaches from the point that makes it, through any clamp, reflection or window."""

from __future__ import annotations

import functools

from tc.ir import build, walk
from tc.ir.expr import Expr, Var
from tc.poly import inverse

_MOST_NODES = 64  # of a subscript, which bounds isl's work


@functools.lru_cache(256)
def reach(subscript: Expr, index: Var, period: int = 0) -> tuple[int, int] | None:
    """The least and greatest of `subscript - index`; with a `period`, by the shorter way round. `None` if unknown."""
    distance = build.sub(subscript, index)
    if period:
        distance = build.sub(build.mod(build.add(distance, period // 2), period), period // 2)
    if all(isinstance(term, Var) for term in build.linear(distance).terms):
        return distance.bounds
    ends = inverse.hull((), (), [distance]) if walk.count(distance) <= _MOST_NODES else None
    return ends[0] if ends else None
