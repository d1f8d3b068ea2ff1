"""Task-local fusion, for reductions with inner axes as in attention: a task takes a few rows through every stage.

A stage is an ordinary kernel over one box of the outer axes, and has an ordinary mapping, whose tasks become a loop.
What passes between stages stays in the task's own memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from tc.analysis.contraction import is_contraction
from tc.analysis.costs import likely_volume
from tc.ir import build, walk
from tc.ir.expr import Expr, Load, Tensor, Var, axis, extent, extents
from tc.ir.kernel import Kernel
from tc.ir.program import Map, Range, Reduce, Statement, Update, dense_strides, reads
from tc.loops import Comment, For, Nest
from tc.options import Cpu
from tc.schedule.context import Context, Mapping
from tc.schedule.cpu.tiles import Tiling
from tc.schedule.cpu.vectors import LINE_BYTES, VectorEmitter
from tc.schedule.emitter import Point
from tc.schedule.memory import Placement

_CACHED_BYTES = 768 << 10  # of all that a task makes, about half of which is alive at once
_MOST_BYTES = 16 << 20
_FREE_BYTES = 64 << 10  # that every task may read again
_REUSE = 48  # terms for each element that every task reads again, and packs again
_ENOUGH_TASKS = 8
_STREAMED = 8  # terms of a contraction that cost what one does whose operand is read just once
_TASK_TERMS = 1 << 19


@dataclass(frozen=True)
class TaskLocal:
    kernel: Kernel
    context: Context[Cpu]
    tiling: Tiling
    choose: Callable[[Kernel, Context[Cpu]], Mapping]  # for a stage

    def lower(self) -> list[Nest]:
        emitter, task = VectorEmitter(self.kernel, self.context), self.tiling.task()
        boxed, descriptions = _in_box(emitter, self.kernel, self.tiling, task), []
        for stage in _stages(boxed):
            for statement in stage.statements:
                if statement.target in stage.stored and not isinstance(statement, Update):
                    tensor = statement.target
                    array = emitter.shared(tensor.name, tensor.dtype, tensor.size, LINE_BYTES)
                    emitter.memory.keep(tensor, Placement(array, dense_strides(tensor.shape)))
            for nest in self.choose(stage, self.context).lower():
                emitter.emit(Comment(nest.mapping))
                emitter.emit(For(nest.block, build.const(0), build.const(nest.block.extent), 1, nest.body))
                descriptions.append(nest.name)
        return [emitter.nest(task, f"task-local: a task takes {self.tiling} through {', '.join(descriptions)}")]


def _in_box(emitter: VectorEmitter, kernel: Kernel, tiling: Tiling, task: Var) -> Kernel:
    """The kernel over one box. Its statements make tensors of the box's size, and updates copy out what is stored.

    Every box is whole: the last along an axis overlaps the one before it, and stores only what is new.
    """
    own = {index: axis(index.name, size) for index, size in tiling.sizes.items()}
    positions: Point = {}
    is_new: Expr = build.TRUE
    for span in tiling.box(emitter, task):
        index = own[span.index]
        first = emitter.let(build.op("min", span.start, span.index.extent - index.extent), f"{index.name}_first")
        positions[span.index] = build.add(first, build.subscript(index))
        if span.index.extent % index.extent:
            is_new = build.both(is_new, build.le(span.start, positions[span.index]))
    needed = {tensor for statement in kernel.statements for tensor in reads(statement)}
    boxed: dict[Tensor, Statement] = {}
    original = {statement.target: statement for statement in kernel.statements}

    def from_box(node: Expr) -> Expr | None:
        if not isinstance(node, Load) or node.tensor not in boxed:
            return None
        pairs = zip(original[node.tensor].axes, node.subscripts)
        return build.load(boxed[node.tensor].target, (own.get(index, subscript) for index, subscript in pairs))

    phases: list[Statement] = []
    for statement in kernel.statements:
        assert not isinstance(statement, Update)
        whole, axes = statement.target, tuple(own.get(index, index) for index in statement.axes)
        target = replace(whole, shape=extents(axes))
        moved = statement.rewritten(from_box, positions)
        boxed[whole] = moved = replace(moved, target=target, axes=axes)
        direct = isinstance(moved, Map) and whole not in needed
        phases += [] if direct else [moved]
        if whole in kernel.stored:
            subscripts = tuple(positions.get(index, build.subscript(index)) for index in statement.axes)
            value = moved.value if direct else build.load(target, axes)
            ranges, stores = tuple(map(Range.of, axes)), build.both(is_new, moved.needed)
            phases.append(
                Update(whole, whole, ranges, subscripts, value, moved.origin, stores, absorbed=moved.absorbed)
            )
    return Kernel(tuple(index for index in own.values() if index.extent > 1), tuple(phases), kernel.stored)


def _stages(kernel: Kernel) -> Iterator[Kernel]:
    """Each reduction with inner axes and its epilogue, and each run of the statements between those."""
    groups: list[list[Statement]] = []
    for statement in kernel.statements:
        last = groups[-1] if groups else []
        if last and _is_wide(kernel, last[0]) and (epilogue := _as_epilogue(statement, last)):
            last.append(epilogue)
        elif last and not _is_wide(kernel, last[0]) and not _is_wide(kernel, statement):
            last.append(statement)
        else:
            groups.append([statement])
    for n, group in enumerate(groups):
        later = {tensor for following in groups[n + 1 :] for s in following for tensor in reads(s)}
        stored = frozenset(s.target for s in group if s.target in later or isinstance(s, Update))
        box = group if _is_wide(kernel, group[0]) else _as_one_map(group)
        outer = [index for index in group[0].axes if index.extent > 1] if box else kernel.outer
        yield Kernel(tuple(outer), tuple(box or group), stored)


def _as_one_map(group: Sequence[Statement]) -> list[Statement] | None:
    """With all their axes outer, if they can be, so that the lanes may lie along any of them."""
    moved = [_in_step(statement, group) for statement in group]
    return None if None in moved else [statement for statement in moved if statement]


def _is_wide(kernel: Kernel, statement: Statement) -> bool:
    return isinstance(statement, Reduce) and bool(kernel.inner(statement))


def _as_epilogue(statement: Statement, group: Sequence[Statement]) -> Statement | None:
    reads_it = not {s.target for s in group}.isdisjoint(reads(statement))
    return _in_step(statement, group) if reads_it else None


def _in_step(statement: Statement, group: Sequence[Statement]) -> Statement | None:
    """The statement over the group's axes, if it needs only the same point of what the group makes."""
    axes, made = group[0].axes, {s.target for s in group}
    if isinstance(statement, Reduce) or extents(statement.axes) != extents(axes):
        return None
    names: Point = dict(zip(statement.axes, axes))
    renamed = statement.rewritten(given=names)
    loads = [load for load in walk.loads(*renamed.expressions) if load.tensor in made]
    if any(load is not build.load(load.tensor, axes) for load in loads):
        return None
    return (
        replace(renamed, axes=axes) if isinstance(renamed, Map) else replace(renamed, ranges=tuple(map(Range.of, axes)))
    )


def tiling_of(kernel: Kernel) -> Tiling | None:
    """The boxes, if keeping the stages' results in cache gains more than reading their other operands again costs."""
    statements = kernel.statements
    if kernel.has_loop or any(isinstance(s, Update) for s in statements):
        return None
    point_bytes = sum(s.target.nbytes for s in statements if s.target not in kernel.stored) // kernel.points
    if not point_bytes or not any(_is_wide(kernel, s) for s in statements):
        return None
    terms = sum(
        r.target.size * likely_volume(r.ranges) * (1 if is_contraction(r) else _STREAMED) for r in kernel.reductions
    )
    inputs = set(kernel.inputs)
    loads = [[load for load in walk.loads(*s.expressions) if load.tensor in inputs] for s in statements]

    def pays(tiling: Tiling) -> bool:
        kept, again = tiling.size * point_bytes, sum(_read_again(own, tiling) for own in loads)
        wasted = tiling.size * tiling.count > 1.1 * kernel.points
        cheap = again <= max(2 * kept, _FREE_BYTES) and all(_is_reused(r, inputs, tiling) for r in kernel.reductions)
        return cheap and not wasted and kept <= _MOST_BYTES and tiling.count >= min(_ENOUGH_TASKS, terms // _TASK_TERMS)

    sizes = (factor << shift for shift in range(14) for factor in (2, 3))
    paying = [tiling for size in (1, *sizes) if pays(tiling := Tiling.of(kernel.outer, size))]
    cached = [tiling for tiling in paying if tiling.size * point_bytes <= _CACHED_BYTES]
    return cached[-1] if cached else next(iter(paying), None)


def _is_reused(reduction: Reduce, inputs: set[Tensor], tiling: Tiling) -> bool:
    """Whether a box uses each operand often enough, of those that other boxes pack again."""
    depth = {r.index for r in reduction.ranges}
    for load in walk.loads(reduction.value):
        mentioned = set(walk.variables(load))
        ignored = [index for index in reduction.axes if index not in mentioned]
        uses = math.prod(tiling.sizes.get(index, index.extent) for index in ignored)
        operand = load.tensor in inputs and mentioned & depth and mentioned.intersection(reduction.axes)
        if operand and uses < min(_REUSE, extent(ignored)):
            return False
    return True


def _read_again(loads: Sequence[Load], tiling: Tiling) -> int:
    """The bytes that a statement reads in one task and in others too. Each statement packs them for itself."""
    cuts = {index: count for index, count in zip(tiling.sizes, tiling.counts) if count > 1}
    shares: dict[Tensor, int] = {}
    for load in loads:
        mentioned = cuts.keys() & walk.variables(load)
        if len(mentioned) < len(cuts):
            shares[load.tensor] = load.tensor.nbytes // math.prod(cuts[index] for index in mentioned)
    return sum(shares.values())
