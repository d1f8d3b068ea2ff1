"""Walks a region from its last statement to its first. A loop becomes one that runs the other way."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tc.autodiff import tapes
from tc.autodiff.adjoint import Writer, axes_of
from tc.autodiff.statements import Region, pull_back
from tc.diagnostics import CompileError
from tc.ir import build, trips, walk
from tc.ir.expr import Tensor, Var
from tc.ir.program import Carry, Loop, Node, Range, Reduce, Statement, volume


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
    index = build.sub(build.sub(loop.range.hi, 1), steps.index)
    inner = Region(Writer(loop.origin), region.active, in_loop=True)
    copies: dict[Tensor, Tensor] = {}
    for value in (carry.current for carry in loop.carries):
        axes = axes_of(value.shape)
        row = build.load(recorded[value], (build.sub(index, loop.range.lo), *axes))
        copies[value] = inner.writer.map(value.name, axes, row)
    body = list(tapes.copied(loop.body, copies, {loop.range.index: index}))
    region.active.update([copy for original, copy in copies.items() if original in region.active])
    again = tapes.recorded(body)
    inner.writer.body += again.body

    carried = [carry for carry in loop.carries if carry.current in region.active or carry.final in region.active]
    starts = [region.adjoint(carry.final).total(carry.final.dtype.wide, region.in_loop) for carry in carried]
    currents = [replace(start, name=f"d{carry.current.name}") for carry, start in zip(carried, starts)]
    for carry, current in zip(carried, currents):
        del region.adjoints[carry.final]
        if carry.next in region.active:
            inner.adjoint(copies.get(carry.next, carry.next)).absorb(current)
    sweep(inner, body, again.tapes, (*outer, steps.index))

    # The gradients of what the body reads from outside are carried too, and grow with each iteration.
    owners = [carry.initial for carry in carried]
    adjoints = [inner.adjoint(copies[carry.current]) for carry in carried]
    local = set(copies.values())
    for tensor, adjoint in inner.adjoints.items():
        if tensor not in local:
            starts.append(region.writer.zeros(adjoint.name, tensor.dtype.wide, tensor.shape))
            currents.append(replace(starts[-1]))
            adjoint.absorb(currents[-1])
            owners.append(tensor)
            adjoints.append(adjoint)
    nexts = [adjoint.total(current.dtype, in_place=True) for adjoint, current in zip(adjoints, currents)]
    carries = tuple(Carry(*values, replace(values[1])) for values in zip(starts, currents, nexts))

    finals = {copies[version]: carry.final for carry in loop.carries for version in tapes.settled(loop, carry)}
    backward = (tapes.loading(node, finals) if isinstance(node, Statement) else node for node in inner.writer.body)
    region.writer.body.append(Loop(steps, carries, tuple(backward), loop.origin))
    for owner, carry in zip(owners, carries):
        if owner in region.active:
            region.adjoint(owner).absorb(carry.final)
