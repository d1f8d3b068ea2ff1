"""Stops a chain's inner axis where a mask rules out all the rest for a whole box, as causal attention's does."""

from __future__ import annotations

from dataclasses import replace

from tc.ir import walk
from tc.ir.expr import Var
from tc.ir.kernel import Kernel
from tc.ir.program import Map, Range, Statement, Update, domain, expressions
from tc.schedule.cpu.tiles import Stopped
from tc.schedule.emitter import Emitter
from tc.schedule.masking import trimmed


def stopped(emitter: Emitter, kernel: Kernel) -> Kernel:
    """All the inner indices of the masked length stop together, or none does."""
    if walk.has_checks(*expressions(kernel.statements)):
        return kernel
    shorter = trimmed(replace(kernel, outer=())).reductions
    cut = [new.ranges[0] for old, new in zip(kernel.reductions, shorter) if new.ranges != old.ranges]
    if len({(r.index.extent, r.hi) for r in cut}) != 1:
        return kernel
    masked, end = cut[0].index, cut[0].hi
    ranges = [r for s in kernel.statements for r in domain(s) if r.index not in kernel.outer]
    indices = {r.index for r in ranges if r.index.within == masked.within}
    still_whole = [r for reduction in shorter for r in reduction.ranges if r.constant and r.index in indices]
    if still_whole or not all(r.constant for r in ranges) or not _needs_nothing_later(kernel, indices):
        return kernel
    end = emitter.let(emitter.value(end), "live")
    names = {index: Stopped(index.name, index.dtype, index.within, end=end) for index in indices}
    return replace(kernel, phases=tuple(_renamed(s, names) for s in kernel.statements))


def _needs_nothing_later(kernel: Kernel, indices: set[Var]) -> bool:
    """Whether what lies past the stop is neither stored nor read from before it."""
    makers = {s.target: s for s in kernel.statements if not isinstance(s, Update)}
    loads = walk.loads(*expressions(kernel.statements))
    pairs = (pair for load in loads if load.tensor in makers for pair in zip(makers[load.tensor].axes, load.subscripts))
    stored = (index for s in kernel.statements if isinstance(s, Update) for index in s.axes)
    return indices.isdisjoint(stored) and all(subscript in indices for index, subscript in pairs if index in indices)


def _renamed(statement: Statement, names: dict[Var, Stopped]) -> Statement:
    statement = statement.rewritten(given=names)
    if isinstance(statement, Update):
        return statement
    axes = tuple(names.get(index, index) for index in statement.axes)
    if isinstance(statement, Map):
        return replace(statement, axes=axes)
    return replace(statement, axes=axes, ranges=tuple(Range.of(names.get(r.index, r.index)) for r in statement.ranges))
