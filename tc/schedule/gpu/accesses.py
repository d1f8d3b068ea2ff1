"""What a kernel's accesses say about how to lay threads over it."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from tc.ir import build, walk
from tc.ir.expr import Expr, Load, Var, axis, extent
from tc.schedule.emitter import Point
from tc.schedule.memory import Memory, aligned

_FAR = 1 << 62  # the stride of a gather


def _footprint(access: Load) -> int:
    """About how many different elements it asks for."""
    spans = math.prod(v.bounds[1] - v.bounds[0] + 1 for v in walk.variables(access) if v.within)
    return spans if walk.loads(*access.subscripts) and spans < 1 << 31 else min(access.tensor.size, spans)


def heavy(accesses: Sequence[Load]) -> list[Load]:
    """Those that make up most of the traffic, the largest first. The rest are broadcast, and served by the cache."""
    ranked = sorted(accesses, key=_footprint, reverse=True)
    return [access for access in ranked if 8 * _footprint(access) > _footprint(ranked[0])]


def distance(memory: Memory, access: Load, index: Var) -> int:
    """How far in memory neighbours along `index` are; an index that the access ignores counts as the farthest."""
    stride = memory.stride(access, index)
    if stride is not None:
        return abs(stride) or 2 * _FAR
    # A quotient or a remainder of the index moves by its factor at most; a subscript read from data goes anywhere.
    terms = memory.place(access.tensor).offset(access.subscripts).terms
    steps = [_FAR if walk.loads(term) else abs(f) for term, f in terms.items() if index in walk.variables(term)]
    return min(steps)


def in_memory_order(memory: Memory, accesses: Sequence[Load], indices: Sequence[Var]) -> tuple[Var, ...]:
    """The indices, slowest first, as the first access that tells them apart has them."""
    return tuple(sorted(indices, key=lambda i: [-distance(memory, access, i) for access in accesses]))


def coordinates(position: Expr, indices: Sequence[Var]) -> Point:
    return dict(zip(indices, build.unflatten(position, [index.bounds[1] + 1 for index in indices])))


def _is_vector(memory: Memory, access: Load, indices: Sequence[Var], count: int) -> bool:
    """Whether each aligned run of `count` flat positions is one aligned access, or one element."""
    run = axis("run", max(2, extent(indices) // count))
    placement = memory.place(access.tensor)
    lanes = [coordinates(build.add(build.mul(run, count), lane), indices) for lane in range(count)]
    offsets = [placement.offset(walk.rewrite_all(access.subscripts, given=lane)) for lane in lanes]
    if any(offset.terms != offsets[0].terms for offset in offsets):
        return False
    steps = [offset.constant - offsets[0].constant for offset in offsets]
    return not any(steps) or (steps == list(range(count)) and aligned(placement.array, offsets[0], count))


def widest_vector(memory: Memory, accesses: Sequence[Load], indices: Sequence[Var], most: int | None) -> int:
    """The longest run that is one access for each of them; a run that is not would spread a warp's requests out."""
    size = max((access.tensor.dtype.bytes for access in accesses), default=16)
    limit = min(most or 16, 16 // size, extent(indices))
    fits = (n for n in (16, 8, 4, 2) if n <= limit and all(_is_vector(memory, a, indices, n) for a in accesses))
    return next(fits, 1)


def distinct_elements(memory: Memory, loads: Sequence[Load], box: Mapping[Var, int]) -> int:
    """How many elements the loads need for a box of points."""
    found: dict[object, set[int]] = defaultdict(set)
    total = 0
    for load in loads:
        strides = {index: memory.stride(load, index) for index in box}
        scattered = math.prod(box[index] for index, stride in strides.items() if stride is None)
        form = memory.place(load.tensor).offset(load.subscripts)
        steps = [range(0, box[index] * stride, stride) for index, stride in strides.items() if stride]
        offsets = {form.constant + sum(step) for step in itertools.product(*steps)}
        seen = found[load.tensor, frozenset(form.terms.items())]
        total += scattered * len(offsets - seen)
        seen |= offsets
    return total
