"""Whether a kernel is better run by blocks that each own a few outer points, and how many points and threads."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from tc.analysis import bounds, costs
from tc.analysis.contraction import contraction_of
from tc.analysis.monoids import monoid_of
from tc.ir import walk
from tc.ir.expr import Tensor, Var, extent
from tc.ir.kernel import Kernel
from tc.ir.program import Range, Reduce, Statement, Update, bounds_of, domain, expressions, reads, volume
from tc.options import Gpu, Options
from tc.schedule.gpu.warps import WARP
from tc.schedule.matrix.sizes import DEVICE_BYTES_A_CYCLE, LATENCY, LAUNCH, has_reuse
from tc.schedule.rounding import ceiling

WIDEST_RUN = 8
_BYTES_A_CYCLE = 48  # that one multiprocessor loads
_OPERATIONS_A_CYCLE = 96
_MERGING = 64  # operations for a team to merge one result
_SECTOR = 32
_MANY_BYTES = 128 * 1024  # for one block, which then needs more loads in flight
_LARGE_PRODUCT = 1 << 24  # multiply-adds
_MOST_NODES = 600


@dataclass(frozen=True)
class BlockLocalSizes:
    points: int
    threads: int


def is_promising(kernel: Kernel) -> bool:
    """False, and quickly, if it has a matrix product so large that it needs its tiles."""
    large = (r for r in kernel.reductions if extent(r.axes) * volume(r.ranges) > _LARGE_PRODUCT)
    found = (contraction_of([r], r.axes) for r in large)
    return not any(c and has_reuse(c, None) for c in found)


def choose_sizes(kernel: Kernel, target: Gpu, options: Options) -> BlockLocalSizes | None:
    """`None` if the parts are better apart."""
    statements = kernel.statements
    varying = [(s, r) for s in statements for r in domain(s) if not r.constant]
    if not all(_is_uniform(kernel, s, r) for s, r in varying) or any(
        isinstance(s, Update) and s.op for s in statements
    ):
        return None
    if not all(r.ranges for r in kernel.reductions):
        return None
    if walk.count(*expressions(statements)) > _MOST_NODES:
        return None
    operations = sum(_terms(kernel, s) * (1 + costs.arithmetic(s.value)) for s in statements)
    operations += _MERGING * sum(extent(kernel.inner(r)) for r in kernel.reductions)
    private, common, distinct = _traffic(kernel)

    def cycles(points: int) -> float:
        block = max((points * private + common) / _BYTES_A_CYCLE, points * operations / _OPERATIONS_A_CYCLE)
        return ceiling(kernel.points, points * target.multiprocessors) * block + LATENCY * len(kernel.reductions)

    counts = [n for n in ((1,) if varying else (1, 2, 4, 8)) if n <= kernel.points]
    threads = options.threads or (512 if private + common > _MANY_BYTES else 256)
    counts = [n for n in counts if n * _shared_bytes(kernel, threads) <= target.shared_bytes // 2]
    if not counts:
        return None
    best = min(counts, key=cycles)
    terms = kernel.points * sum(_terms(kernel, r) for r in kernel.reductions)
    arithmetic = terms / (_OPERATIONS_A_CYCLE * target.multiprocessors)
    apart = (_longest_path(kernel) - 1) * LAUNCH + 1.25 * max(distinct / DEVICE_BYTES_A_CYCLE, arithmetic)
    return BlockLocalSizes(best, threads) if cycles(best) <= apart else None


def _longest_path(kernel: Kernel) -> int:
    """Of reductions that wait for each other."""
    lengths: dict[Tensor, int] = {}
    for s in kernel.statements:
        lengths[s.target] = max((lengths.get(t, 0) for t in reads(s)), default=0) + isinstance(s, Reduce)
    return max(lengths.values())


def _is_uniform(kernel: Kernel, statement: Statement, varying: Range) -> bool:
    """Whether it is a reduction's only range, and the same for a whole outer point."""
    alone = isinstance(statement, Reduce) and len(statement.ranges) == 1
    return alone and not any(walk.mentions(end, kernel.inner(statement)) for end in (varying.lo, varying.hi))


def with_uniform_ranges(kernel: Kernel) -> Kernel:
    """A range that differs between the results of one outer point becomes a guard."""

    def uniform(s: Statement) -> Statement:
        varies = any(not r.constant and not _is_uniform(kernel, s, r) for r in domain(s))
        if not varies or not isinstance(s, Reduce) or s.gives_position or walk.loads(*bounds_of(s.ranges)):
            return s
        return s if walk.has_checks(*bounds_of(s.ranges)) else bounds.as_box(s)

    return replace(kernel, phases=tuple(map(uniform, kernel.statements)))


def _lengths(kernel: Kernel, statement: Statement) -> dict[Var, int]:
    """Of each index but the outer ones."""
    return {r.index: costs.likely_length(r) for r in domain(statement) if r.index not in kernel.outer}


def _terms(kernel: Kernel, statement: Statement) -> int:
    return math.prod(_lengths(kernel, statement).values())


def _traffic(kernel: Kernel) -> tuple[int, int, int]:
    """Bytes that each point moves for itself, that a block's points share, and that differ in the whole kernel."""
    inputs = set(kernel.inputs)
    private = common = distinct = 0
    for s in kernel.statements:
        lengths = _lengths(kernel, s)
        accesses = [load for load in walk.loads(*s.expressions) if load.tensor in inputs]
        accesses += [kernel.output(s).written] if s.target in kernel.stored else []
        for access in accesses:
            used = walk.variables(access)
            count = math.prod(lengths.get(index, 1) for index in used)
            distinct += min(access.tensor.size, count * extent(set(used) & set(kernel.outer))) * access.dtype.bytes
            moving = [e for e in access.subscripts if walk.variables(e)]
            size = access.dtype.bytes if moving and walk.mentions(moving[-1], lengths) else _SECTOR
            if walk.mentions(access, kernel.outer):
                private += count * size
            else:
                common += count * size
    return private, common, distinct


def _shared_bytes(kernel: Kernel, threads: int) -> int:
    """At most, for each point: every value, and the partial results of every reduction."""
    total = 0
    for s in kernel.statements:
        size = extent(kernel.inner(s))
        total += size * s.target.dtype.bytes + 16
        if isinstance(s, Reduce):
            partials = min(size * threads // WARP, max(size, threads * WIDEST_RUN))
            total += sum(partials * e.dtype.bytes + 16 for e in monoid_of(s).identity)
    return total
