"""Shrinks a table that a loop fills to the part that is live, if little of it is read afterwards.

`poly/folding.py` finds how. It runs after `make_in_place`, when all the values of a table are known to share one array.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from tc.ir import build, walk
from tc.ir.expr import Tensor
from tc.ir.kernel import Kernel, written_out
from tc.ir.program import Carry, Loop, Map, Program, Step, Update, reads, steps
from tc.poly import folding
from tc.poly.budget import TooHard, bounded
from tc.poly.region import Region
from tc.poly.scop import Scop
from tc.rewrite.device import Device
from tc.rewrite.reshaping import Reshaping, values_of


def fold_storage(program: Program, device: Device) -> Program:
    return replace(program, body=tuple(_region(list(steps(program.body)), program.outputs)))


def _region(body: list[Step], needed: Sequence[Tensor]) -> list[Step]:
    for position, loop in enumerate(body):
        if isinstance(loop, Loop):
            body[position] = replace(loop, body=tuple(_region(list(steps(loop.body)), [c.next for c in loop.carries])))
            for number, carry in enumerate(loop.carries):
                if carry.final not in needed and sum(n > 1 for n in carry.final.shape) > 1:
                    body[:] = _folded(body, position, number)
    return body


def _folded(body: list[Step], position: int, number: int) -> list[Step]:
    loop = body[position]
    assert isinstance(loop, Loop)
    carry = loop.carries[number]
    start = next((s for s in body if isinstance(s, Map) and s.target is carry.initial), None)
    readers = [step for step in body if carry.final in reads(step)]
    others = [step for step in body if step is not loop and carry.initial in reads(step)]
    if start is None or start.value.checked or not all(_only_looks(step, carry) for step in readers):
        return body
    if others and (reads(start) or not all(isinstance(step, Map) for step in others)):
        return body
    folded = None
    with contextlib.suppress(TooHard), bounded():
        nest, whole = (Scop(Region(Kernel((), (loop, *after), frozenset()))) for after in ((), readers))
        folded = folding.find(nest, whole, carry.initial)
    if folded is None:
        return body
    reshaping = Reshaping(values_of(carry.initial, [loop]), folded.fold.folded_shape, folded.fold.at)
    value = build.select(folded.needed, walk.substitute(start.value, dict(zip(start.axes, folded.start))), 0)
    value = walk.substitute(value, {a: build.subscript(a) for a in folded.axes})
    first = Map(reshaping.new[carry.initial], folded.axes, value, start.origin, start.absorbed)
    written = written_out({carry.initial: start})  # other tables may start as copies of this one
    body = [step.rewritten(written) if isinstance(step, Map) and step in others else step for step in body]
    return [first if step is start else reshaping.step(step) if step in (loop, *readers) else step for step in body]


def _only_looks(step: Step, carry: Carry) -> bool:
    return not isinstance(step, Loop) and not (isinstance(step, Update) and step.base is carry.final)
