"""Transposes the linear statements of a region, from the last to the first. A loop becomes one that runs backwards."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tc.autodiff import shortcuts
from tc.autodiff.adjoint import Writer
from tc.autodiff.statements import Region, transpose_statement
from tc.autodiff.tapes import Recorder
from tc.autodiff.versions import copied
from tc.ir import build, walk
from tc.ir.dtypes import I64
from tc.ir.expr import Tensor, Var, numbered_axes
from tc.ir.program import Carry, Flag, Loop, Map, Node, Range, Reduce, Statement, bounds_of, loops, reads, volume


def transpose(region: Region, body: Sequence[Node], recorder: Recorder) -> None:
    """`recorder` has recorded `body`."""
    for node in reversed(body):
        if isinstance(node, Loop):
            if any(carry.final in region.adjoints for carry in node.carries):
                region.writer.origin = node.origin
                _reverse(region, node, recorder)
        elif isinstance(node, Statement) and node.target in region.adjoints:
            region.writer.origin = replace(node.origin, name="")
            transpose_statement(region, node)


def _countdown(over: Range) -> Range:
    # Promising a single value would let the variable fold away, and turn ranges that vary into constant ones.
    return Range(Var(over.index.name, within=(0, max(2, volume([over])))), build.const(0), build.sub(over.hi, over.lo))


def _reverse(region: Region, loop: Loop, recorder: Recorder) -> None:
    """Each backward iteration replays its forward one, and then transposes that."""
    steps = _countdown(loop.range)
    copies = {carry.current: replace(carry.current) for carry in loop.carries}
    index = build.sub(build.sub(loop.range.hi, 1), steps.index)
    inner_bounds = bounds_of(inner.range for inner in loops(loop.body))  # these cannot follow data
    if loop.flag and loop.range.index not in walk.variables(*inner_bounds):
        body, flags = _replay_from_its_end(region.writer, loop, recorder, steps.index, copies)
    else:
        body, flags = copied(recorder.replays[loop], copies, {loop.range.index: index}), []
    for tensors in (region.linear, region.active):
        tensors.update([copy for original, copy in copies.items() if original in tensors])
    inner = Region(Writer(loop.origin, recorder.recorded(body)), region.linear, region.active, region.off, in_loop=True)

    # It carries the gradients of what the loop carried, and those of what it read from outside, which only grow.
    carried = [carry for carry in loop.carries if carry.current in region.active or carry.final in region.active]
    looked_at = [*reads(replace(loop, carries=())), *(carry.next for carry in carried)]
    outside = [tensor for tensor in dict.fromkeys(looked_at) if tensor in region.active and tensor not in copies]
    begun = [tensor for tensor in outside if region.in_loop and region.adjoint(tensor).is_begun]
    starts = [_taken(region, carry.final) for carry in carried]
    starts += [_taken(region, tensor) if tensor in begun else _zeros(region, tensor) for tensor in outside]
    owners = [*(carry.initial for carry in carried), *outside]
    currents = [replace(start, name=owner.name) for start, owner in zip(starts, owners)]
    for tensor, current in zip([*(copies.get(carry.next, carry.next) for carry in carried), *outside], currents):
        if tensor in region.active:
            inner.adjoint(tensor).absorb(current)
    transpose(inner, body, recorder)
    nexts = [_taken(inner, copies[carry.current]) for carry in carried]
    for tensor, current in zip(outside, currents[len(carried) :]):
        may_write = tensor not in begun and not flags and shortcuts.SINGLE_WRITES not in region.off
        once = inner.adjoint(tensor).written_once(current, steps.index) if may_write else None
        nexts.append(once or _taken(inner, tensor))

    carries = [Carry(*values, replace(values[1])) for values in zip(starts, currents, nexts)]
    backward = Loop(steps, (*flags, *carries), tuple(inner.finished()), loop.origin)
    region.writer.body.append(_without_constant_carries(backward))
    for owner, carry in zip(owners, carries):
        if owner in region.active:
            region.adjoint(owner).absorb(carry.initial if carry.next is carry.current else carry.final)


def _replay_from_its_end(
    before: Writer, loop: Loop, recorder: Recorder, step: Var, copies: dict[Tensor, Tensor]
) -> tuple[list[Node], list[Flag]]:
    """The replay of a loop that may end early starts at the last iteration that ran, and so can end early too."""
    assert loop.flag is not None
    tape = recorder.flags[loop]
    time, *axes = numbered_axes(tape.shape)
    ran = Reduce(
        Tensor("iterations", I64, ()),
        (),
        "max",
        tuple(map(Range.of, (time, *axes))),
        build.select(build.load(tape, (time, *axes)), build.add(time, 1), 0),
        loop.origin,
    )
    before.body.append(ran)
    count = build.op("min", build.op("max", ran.element, 0), time.extent)
    index = build.add(loop.range.lo, build.op("max", build.sub(build.sub(count, 1), step), 0))
    body = copied(recorder.replays[loop], copies, {loop.range.index: index})
    start = before.map("going", tuple(axes), build.lt(0, count))
    flag = Flag(start, *(replace(start) for _ in range(3)))
    for position, node in enumerate(body):
        if isinstance(node, Map) and node.target is copies[loop.flag.current]:
            body[position] = replace(node, value=build.both(build.load(flag.current, node.axes), node.value))
    going = build.both(build.load(flag.current, axes), build.lt(build.add(step, 1), count))
    return [*body, Map(flag.next, tuple(axes), going, loop.origin)], [flag]


def _taken(region: Region, tensor: Tensor) -> Tensor:
    return region.total(tensor, tensor.dtype.wide)


def _zeros(region: Region, tensor: Tensor) -> Tensor:
    return region.writer.zeros(tensor.name, tensor.dtype.wide, tensor.shape)


def _without_constant_carries(loop: Loop) -> Loop:
    """Carrying a value that never changes would cost a copy of it."""
    tensors = {carry.current: carry.initial for carry in loop.carries if carry.next is carry.current}
    body = tuple(copied(loop.body, tensors, {}, fresh=False))
    changing = (carry for carry in loop.carries if carry.next is not carry.current)
    return replace(loop, body=body, carries=tuple(replace(c, next=tensors.get(c.next, c.next)) for c in changing))
