"""The reverse sweep: walks a region from its last statement to its first. A loop becomes one that runs backwards."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tc.autodiff import tapes
from tc.autodiff.addends import AdjointTerm
from tc.autodiff.adjoint import Writer
from tc.autodiff.gather import is_injective
from tc.autodiff.statements import Region, pull_back
from tc.diagnostics import CompileError
from tc.ir import build, trips, walk
from tc.ir.expr import Expr, Tensor, Var, axes_for
from tc.ir.program import Carry, Loop, Node, Range, Reduce, Statement, Update, reads, volume


def sweep(region: Region, body: Sequence[Node], recorded: Mapping[Tensor, Tensor], outer: Sequence[Var] = ()) -> None:
    """`recorded` has the tapes of the loops of `body`, and `outer` the variables of the loops around it."""
    region.reductions.update({node.target: node for node in body if isinstance(node, Reduce)})
    for node in reversed(body):
        if isinstance(node, Loop):
            if any(carry.final in region.adjoints for carry in node.carries):
                region.writer.origin = node.origin
                _reverse(region, node, recorded, outer)
        elif isinstance(node, Statement) and node.target in region.adjoints:
            region.writer.origin = replace(node.origin, name="")
            pull_back(region, node)


def _countdown(loop: Loop, outer: Sequence[Var]) -> Range:
    name, length, most = loop.range.index.name, build.sub(loop.range.hi, loop.range.lo), volume([loop.range])
    scalars = [scalar.name for scalar in walk.variables(length) if scalar not in outer]
    if scalars or (build.known(length) is None and most > trips.MOST_IDLE):
        cause = f"its length depends on {scalars[0]}, which is" if scalars else "its length is"
        advice = f"take the length from a size, or give it a limit, as in `for {name} in 0:min(n, 1000)`"
        message = f"the loop over {name} cannot be differentiated: {cause} only known at launch; {advice}"
        raise CompileError.at(loop.origin, message)
    # Promising a single value would let the variable fold away, and turn ranges that vary into constant ones.
    return Range(Var(name, within=(0, max(2, most))), build.const(0), length)


def _reverse(region: Region, loop: Loop, recorded: Mapping[Tensor, Tensor], outer: Sequence[Var]) -> None:
    """Each backward iteration repeats its forward one from the tapes, and then sweeps that."""
    steps = _countdown(loop, outer)
    inner = Region(Writer(loop.origin), region.active, in_loop=True)
    body, copies = _replay(inner.writer, loop, recorded, build.sub(build.sub(loop.range.hi, 1), steps.index))
    region.active.update([copy for original, copy in copies.items() if original in region.active])
    again = tapes.recorded(body)
    inner.writer.body += again.body
    blanks = {copies[carry.current]: carry for carry in loop.carries if carry.initial not in region.active}
    inner.first_writes = {
        node.target
        for node in body
        if isinstance(node, Update) and node.base in blanks and copies.get(blanks[node.base].next) is node.target
        if is_injective(AdjointTerm(node.ranges, node.subscripts, (), node.value), node.base.shape, steps.index)
    }

    # It carries the gradients of what the loop carried, and those of what it read from outside, which only grow.
    carried = [carry for carry in loop.carries if carry.current in region.active or carry.final in region.active]
    looked_at = [*reads(replace(loop, carries=())), *(carry.next for carry in carried)]
    outside = [tensor for tensor in dict.fromkeys(looked_at) if tensor in region.active and tensor not in copies]
    begun = [tensor for tensor in outside if region.in_loop and region.adjoint(tensor).is_begun]
    starts = [_taken(region, carry.final) for carry in carried]
    starts += [_taken(region, tensor) if tensor in begun else _zeros(region, tensor) for tensor in outside]
    owners = [*(carry.initial for carry in carried), *outside]
    currents = [replace(start, name=f"d{owner.name}") for start, owner in zip(starts, owners)]
    for tensor, current in zip([*(copies.get(carry.next, carry.next) for carry in carried), *outside], currents):
        if tensor in region.active:
            inner.adjoint(tensor).absorb(current)
    sweep(inner, body, again.tapes, (*outer, steps.index))
    nexts = [_taken(inner, copies[carry.current]) for carry in carried]
    for tensor, current in zip(outside, currents[len(carried) :]):
        once = None if tensor in begun else inner.adjoint(tensor).written_once(current, steps.index)
        nexts.append(once or _taken(inner, tensor))

    known = {copies[version]: carry.final for carry in loop.carries for version in tapes.settled(loop, carry)}
    backward = [
        node.rewritten(walk.loading(known)) if isinstance(node, Statement) else node for node in inner.writer.body
    ]
    carries = [Carry(*values, replace(values[1])) for values in zip(starts, currents, nexts)]
    region.writer.body.append(_without_constant_carries(Loop(steps, tuple(carries), tuple(backward), loop.origin)))
    for owner, carry in zip(owners, carries):
        if owner in region.active:
            region.adjoint(owner).absorb(carry.initial if carry.next is carry.current else carry.final)


def _replay(
    writer: Writer, loop: Loop, recorded: Mapping[Tensor, Tensor], index: Expr
) -> tuple[list[Node], dict[Tensor, Tensor]]:
    """A copy of the body for the iteration `index`, and the copy of each of its tensors."""
    copies: dict[Tensor, Tensor] = {}
    for value in (carry.current for carry in loop.carries):
        axes = axes_for(value.shape)
        row = build.load(recorded[value], (build.sub(index, loop.range.lo), *axes))
        copies[value] = writer.map(value.name, axes, row)
    return list(tapes.copied(loop.body, copies, {loop.range.index: index})), copies


def _taken(region: Region, tensor: Tensor) -> Tensor:
    """The adjoint so far, which the caller takes charge of."""
    total = region.adjoint(tensor).total(tensor.dtype.wide, region.in_loop)
    del region.adjoints[tensor]
    return total


def _zeros(region: Region, tensor: Tensor) -> Tensor:
    return region.writer.zeros(f"d{tensor.name}", tensor.dtype.wide, tensor.shape)


def _without_constant_carries(loop: Loop) -> Loop:
    """Carrying a value that never changes would cost a copy of it."""
    tensors = {carry.current: carry.initial for carry in loop.carries if carry.next is carry.current}
    body = tuple(tapes.copied(loop.body, tensors, {}))
    changing = (carry for carry in loop.carries if carry.next is not carry.current)
    return replace(loop, body=body, carries=tuple(replace(c, next=tensors.get(c.next, c.next)) for c in changing))
