"""Turns a map that reads a reduction through a reshape into a write in the reduction's own axes.

`Y(m) = S(m / F, m % F)` shares no axis with `S`, but `Y(g * F + f) = S(g, f)` can be its epilogue.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from tc.fuse import graph
from tc.ir import build, walk
from tc.ir.expr import Const, Op, Tensor, Var, axis
from tc.ir.program import Loop, Map, Node, Program, Range, Reduce, Step, Update, reads, steps


def align_reshapes(program: Program) -> Program:
    return replace(program, body=tuple(_region(program.body)))


def _region(body: Iterable[Node]) -> Iterator[Step]:
    reduced: set[Tensor] = set()  # reductions, and the maps that are likely to join their kernels
    for step in steps(body):
        if isinstance(step, Loop):
            step = replace(step, body=tuple(_region(step.body)))
        elif isinstance(step, Reduce):
            reduced.add(step.target)
        elif isinstance(step, Map) and not reduced.isdisjoint(reads(step)):
            if update := _aligned(step, reduced):
                yield Map(update.base, step.axes, build.const(0, update.base.dtype), step.origin)  # never run
                step = update
            else:
                reduced.add(step.target)
        yield step


def _aligned(statement: Map, reduced: set[Tensor]) -> Update | None:
    target = statement.target
    ranges = tuple(Range.of(a) for a in statement.axes if a.extent != 1)
    subscripts = tuple(map(build.subscript, statement.axes))
    if target.size == 0:
        return None
    update = Update(target, replace(target), ranges, subscripts, statement.value, statement.origin)
    while split := _split(update, reduced):
        update = split
    loads = [load for load in walk.loads(update.value) if load.tensor in reduced]
    if update.ranges is ranges or not all(graph.visits_once(update, load) for load in loads):
        return None
    return replace(update, absorbed=statement.absorbed)


def _split(update: Update, reduced: set[Tensor]) -> Update | None:
    """Cuts in two an index that a subscript of a reduction divides."""
    for node in walk.nodes(*(load for load in walk.loads(update.value) if load.tensor in reduced)):
        match node:
            case Op("div" | "mod", (Var() as index, Const(int(size)))) if index in update.axes:
                if 1 < size < index.extent and (index.extent % size == 0 or index.extent > 2 * size):
                    return _cut(update, index, size)
    return None


def _cut(update: Update, index: Var, size: int) -> Update:
    parts = axis(index.name, -(-index.extent // size)), axis(index.name, size)
    ranges = tuple(part for r in update.ranges for part in (map(Range.of, parts) if r.index is index else (r,)))
    joined = build.add(build.mul(parts[0], size), parts[1])
    cut = replace(update, ranges=ranges).rewritten(given={index: joined})
    return replace(cut, predicate=build.both(build.lt(joined, index.extent), cut.predicate))
