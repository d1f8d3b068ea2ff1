"""Makes it safe for every update and loop to take over the memory of the value that it starts from."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from tc.analysis import coverage
from tc.diagnostics import Origin
from tc.fuse import graph
from tc.ir import build, walk
from tc.ir.expr import Tensor, extents
from tc.ir.program import Loop, Map, Node, Program, Range, Step, Update, lineage, loops, reads, steps, writes
from tc.poly import dependences

Pins = Sequence[tuple[Tensor, Tensor]]  # a value, and the later one that must end up in its memory


def _predecessors(body: Iterable[Node]) -> dict[Tensor, Tensor]:
    """For each value that a step of this region makes in place, the one that it replaces."""
    return {new: old for step in steps(body) for new, old in zip(writes(step), graph.consumed(step))}


def alias_outputs(program: Program) -> Program:
    """Ends each `inout` parameter and carried value with an update of itself, and gives each result its own tensor.

    These are copies, which producer inlining and fusion then remove wherever that is safe.
    """
    body, finals = _pinned(program.body, program.updates, program.origin)
    taken = {*program.parameters, *finals}
    results = []
    for name, tensor in program.results:
        if tensor in taken:
            body.append(copy := graph.copy_of(tensor, program.origin))
            tensor = copy.target
        taken.add(tensor)
        results.append((name, tensor))
    updates = tuple((parameter, final) for (parameter, _), final in zip(program.updates, finals))
    return replace(program, body=tuple(body), results=tuple(results), updates=updates)


def _pinned(region: Sequence[Node], pins: Pins, origin: Origin) -> tuple[list[Step], list[Tensor]]:
    body: list[Step] = []
    for step in steps(region):
        if isinstance(step, Loop):
            inner, nexts = _pinned(step.body, [(c.current, c.next) for c in step.carries], step.origin)
            carries = tuple(replace(carry, next=tensor) for carry, tensor in zip(step.carries, nexts))
            step = replace(step, carries=carries, body=tuple(inner))
        body.append(step)
    predecessors, finals = _predecessors(body), []
    origins = {tensor: step.origin for step in body for tensor in writes(step)}
    for first, last in pins:
        if first.size == 0:
            last = first if lineage(last, predecessors)[-1] is not first else last
        elif lineage(last, predecessors)[-1] is not first:
            copy = graph.copy_of(last, origins.get(last, origin))
            over = tuple(Range.of(a) for a in copy.axes if a.extent != 1)
            subscripts = tuple(map(build.subscript, copy.axes))
            body.append(Update(last := replace(first), first, over, subscripts, copy.value, copy.origin))
        finals.append(last)
    return body, finals


def make_in_place(program: Program) -> Program:
    """Adds a copy wherever something still needs a value whose memory is taken over. Runs after `alias_outputs`."""
    body, renamed = _owning(program.body, program.updates, [tensor for _, tensor in program.results])
    return replace(graph.with_body(program, body, renamed), updates=program.updates)


def _owning(region: Sequence[Node], pins: Pins, results: Sequence[Tensor]) -> tuple[list[Step], dict[Tensor, Tensor]]:
    predecessors = _predecessors(region)
    pinned = {tensor for _, last in pins for tensor in lineage(last, predecessors)}
    own = {tensor for step in region for tensor in writes(step)}
    last_read = {tensor: n for n, step in enumerate(region) for tensor in reads(step)}
    last_read.update(dict.fromkeys(results, len(region)))
    body: list[Step] = []
    renamed: dict[Tensor, Tensor] = {}
    for n, original in enumerate(steps(region)):
        starts: list[Tensor] = []
        wanted_inside = graph.loaded(original) if isinstance(original, Loop) else []
        step = graph.reading(original, renamed)
        for new, old in zip(writes(original), graph.consumed(original)):
            needed = last_read[old] > n or old in wanted_inside
            if new not in pinned and (needed or old not in own or old in pinned or old in starts):
                body.append(copy := graph.copy_of(renamed.get(old, old), step.origin))
                old = copy.target
            elif needed:  # the pinned line keeps the memory, and the other readers get the copy
                body.append(copy := graph.copy_of(old, step.origin))
                renamed[old] = copy.target
                step = graph.reading(step, renamed) if isinstance(step, Loop) else step
            starts.append(old)
        if isinstance(step, Loop):
            inner, _ = _owning(step.body, [(c.current, c.next) for c in step.carries], ())
            carries = tuple(replace(carry, initial=start) for carry, start in zip(step.carries, starts))
            body.append(replace(step, carries=carries, body=tuple(inner)))
        else:
            body += _without_hazards(replace(step, base=starts[0])) if isinstance(step, Update) else [step]
    return body, renamed


def _without_hazards(update: Update) -> Iterator[Step]:
    """An update reads its whole right-hand side before it writes, so what it would overwrite is read first."""
    loads = [load for load in walk.loads(*update.expressions) if load.tensor is update.base]
    hazards = {load for load in loads if dependences.reads_what_another_writes(update, load)}
    if not hazards:
        yield update
    elif all(r.constant for r in update.ranges) and hazards.isdisjoint(walk.loads(*update.expressions[1:])):
        values = Tensor(update.target.name, update.target.dtype, extents(update.axes))
        yield Map(values, update.axes, build.select(update.predicate, update.value, 0), update.origin)
        yield replace(update, value=build.load(values, update.axes))
    else:
        yield (copy := graph.copy_of(update.base, update.origin))
        yield update.rewritten(walk.loading({update.base: copy.target}))


def storage(program: Program) -> dict[Tensor, Tensor]:
    """For each tensor that shares memory, the first value that the memory holds."""
    first: dict[Tensor, Tensor] = {}

    def visit(region: Iterable[Node]) -> None:
        for step in steps(region):
            for new, old in zip(writes(step), graph.consumed(step)):
                first[new] = first.setdefault(old, old)
            if isinstance(step, Loop):
                first.update({carry.current: first[carry.initial] for carry in step.carries})
                visit(step.body)

    visit(program.body)
    return first


def is_overwritten_unread(
    tensor: Tensor, step: Step, is_needed: Callable[[Tensor], bool], start: Map | None = None
) -> bool:
    """Whether the step writes every element of a value that `start` has given it, and looks at none."""
    if isinstance(step, Update):
        is_blind = not step.op and not step.predicate.checked and tensor not in graph.loaded(step)
        return is_blind and coverage.write_all([((), step)], start)
    assert isinstance(step, Loop)
    if any(loop.flag for loop in loops([step])):  # it may end before it has written everything
        return False
    if _is_spare(tensor, step, is_needed):
        return True
    updates = _blind_updates(tensor, step, ())
    moving = updates and all(step.range.index in walk.variables(*u.subscripts) for _, u in updates)
    return bool(updates and moving and coverage.write_all(updates, start))


def _is_spare(tensor: Tensor, loop: Loop, is_needed: Callable[[Tensor], bool]) -> bool:
    """Whether the first iteration overwrites it unread, and nothing looks at it after the loop."""
    (carry,) = (carry for carry in loop.carries if carry.initial is tensor)
    match [step for step in loop.body if carry.current in reads(step)]:
        case [Update() as update] if update.base is carry.current and not is_needed(carry.final):
            first = replace(update, predicate=walk.substitute(update.predicate, {loop.range.index: loop.range.lo}))
            return is_overwritten_unread(carry.current, first, is_needed)
    return False


def _blind_updates(tensor: Tensor, loop: Loop, outer: tuple[Range, ...]) -> list[tuple[Sequence[Range], Update]] | None:
    (current,) = (carry.current for carry in loop.carries if carry.initial is tensor)
    nest = (*outer, loop.range)
    found: list[tuple[Sequence[Range], Update]] = []
    for step in steps(loop.body):
        if current in graph.loaded(step):
            return None
        if current not in graph.consumed(step):
            continue
        if isinstance(step, Loop):
            inner = _blind_updates(current, step, nest)
        else:
            inner = [(nest, step)] if isinstance(step, Update) and not step.op else None
        if inner is None:
            return None
        found += inner
        current = writes(step)[graph.consumed(step).index(current)]
    return found
