"""Takes out of a loop what does not depend on the values that it carries.

A statement that is the same in every iteration is computed once. A product that changes only with the loop's variable,
as a recurrent layer's product with its input does, becomes one large product for all the iterations.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from tc.analysis.contraction import is_contraction
from tc.ir import build, walk
from tc.ir.expr import Tensor, axis
from tc.ir.program import Loop, Node, Program, Reduce, Step, Update, reads, steps, writes
from tc.rewrite.device import Device
from tc.rewrite.reshaping import Reshaping

_MOST_BYTES = 1 << 26  # of what leaves a loop, unless it is within `_GROWTH` times its largest operand
_GROWTH = 8


def hoist_invariants(program: Program, device: Device) -> Program:
    return replace(program, body=tuple(_region(program.body)))


def _region(body: Iterable[Node]) -> Iterator[Step]:
    for step in steps(body):
        yield from _hoisted(replace(step, body=tuple(_region(step.body)))) if isinstance(step, Loop) else (step,)


def _hoisted(loop: Loop) -> Iterator[Step]:
    index, pending, kept = loop.range.index, list(steps(loop.body)), []
    changing = {carry.current for carry in loop.carries}
    taken_over = {carry.next for carry in loop.carries} | {t for step in pending for t in _consumed(step)}
    runs = loop.range.lo.bounds[1] < loop.range.hi.bounds[0]
    own = build.sub(index, loop.range.lo)
    while pending:
        step = pending.pop(0)
        if not isinstance(step, Loop | Update) and step.target not in taken_over and changing.isdisjoint(reads(step)):
            fixed = index not in walk.variables(*step.expressions) and step.target.nbytes <= _room(step)
            if fixed and (runs or walk.is_harmless(*step.expressions)):
                yield step
                continue
            if isinstance(step, Reduce) and not loop.flag and (batched := _for_all_iterations(loop, step)):
                reshaping = Reshaping([step.target], batched.target.shape, lambda at: (own, *at))
                yield replace(batched, target=reshaping.new[step.target])
                pending = list(map(reshaping.step, pending))
                continue
        changing.update(writes(step))
        kept.append(step)
    yield replace(loop, body=tuple(kept))


def _consumed(step: Step) -> list[Tensor]:
    if isinstance(step, Loop):
        return [tensor for carry in step.carries for tensor in (carry.initial, carry.next)]
    return [step.base] if isinstance(step, Update) else []


def _room(statement: Step) -> int:
    """In bytes. Inside the loop a larger value might never be stored."""
    return max([_MOST_BYTES, *(_GROWTH * tensor.nbytes for tensor in reads(statement))])


def _for_all_iterations(loop: Loop, statement: Reduce) -> Reduce | None:
    count, target = build.known(build.sub(loop.range.hi, loop.range.lo)) or 0, statement.target
    if count < 2 or count * target.nbytes > _room(statement) or not all(r.constant for r in statement.ranges):
        return None
    step = axis(loop.range.index.name, count)
    moved = statement.rewritten(given={loop.range.index: build.add(loop.range.lo, step)})
    batched = replace(moved, target=Tensor(target.name, target.dtype, (count, *target.shape)), axes=(step, *moved.axes))
    shares_an_operand = any(step not in walk.variables(load) for load in walk.loads(batched.value) if load.subscripts)
    return batched if is_contraction(batched) and shares_an_operand else None
