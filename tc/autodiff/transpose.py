"""Transposes the linear statements of a region, from the last to the first. A loop becomes one that runs backwards."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tc.autodiff import shortcuts
from tc.autodiff.adjoint import Writer
from tc.autodiff.statements import Region, transpose_statement
from tc.autodiff.tapes import Recorder
from tc.autodiff.versions import copied
from tc.ir import build
from tc.ir.expr import Tensor, Var
from tc.ir.program import Carry, Loop, Node, Range, Statement, reads, volume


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
    body = copied(recorder.replays[loop], copies, {loop.range.index: index})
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
        may_write = tensor not in begun and shortcuts.SINGLE_WRITES not in region.off
        once = inner.adjoint(tensor).written_once(current, steps.index) if may_write else None
        nexts.append(once or _taken(inner, tensor))

    carries = [Carry(*values, replace(values[1])) for values in zip(starts, currents, nexts)]
    backward = Loop(steps, tuple(carries), tuple(inner.finished()), loop.origin)
    region.writer.body.append(_without_constant_carries(backward))
    for owner, carry in zip(owners, carries):
        if owner in region.active:
            region.adjoint(owner).absorb(carry.initial if carry.next is carry.current else carry.final)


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
