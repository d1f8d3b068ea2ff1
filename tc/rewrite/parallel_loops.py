"""Turns a loop that carries no dependence into an axis of its statements, which are then boxes like any others.

for i in 0:N                                s(i) = 0
    s = 0                         =>        for k in 0:K
    for k in 0:K  s = f(s, A(i, k))             s(i) = f(s(i), A(i, k))
    Y(i) = s                                Y(i) = s(i)

It runs after `make_in_place`, when an update is known to overwrite its base.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from tc.ir import build, walk
from tc.ir.expr import Expr, Load, Tensor, axis
from tc.ir.kernel import Kernel
from tc.ir.program import Loop, Node, Program, Range, Step, Update, bounds_of, loops, statements, steps, volume
from tc.poly.budget import TooHard, bounded
from tc.poly.region import Level, Region, memories
from tc.poly.scop import Scop
from tc.rewrite.device import Device
from tc.rewrite.live_ranges import live_ranges

_MOST_BYTES = 1 << 24  # of a temporary with the new axis, unless the loop uses a tensor as large anyway


def parallel_loops(program: Program, device: Device) -> Program:
    finals: dict[Tensor, Tensor] = {}
    body = tuple(_region(program.body, finals))
    results = tuple((name, finals.get(tensor, tensor)) for name, tensor in program.results)
    updates = tuple((parameter, finals.get(tensor, tensor)) for parameter, tensor in program.updates)
    if len(list(loops(body))) == len(list(loops(program.body))):
        return program
    return live_ranges(replace(program, body=body, results=results, updates=updates), device)


def _region(body: Iterable[Node], same: dict[Tensor, Tensor]) -> Iterator[Step]:
    """`same` gains what now stands for each value that a loop carried."""
    for step in steps(body):
        if not isinstance(step, Loop):
            step = step.rewritten(walk.loading(same)) if same else step
            yield replace(step, base=same.get(step.base, step.base)) if isinstance(step, Update) else step
            continue
        carries = tuple(replace(carry, initial=same.get(carry.initial, carry.initial)) for carry in step.carries)
        inner = tuple(_region(step.body, same))
        loop = replace(step, body=inner, carries=tuple(replace(c, next=same.get(c.next, c.next)) for c in carries))
        if loop.on_host or not _is_box(loop):
            yield loop
            continue
        same.update({carry.current: carry.initial for carry in loop.carries})
        yield from _region(_Widening(loop).steps(loop.body), same)
        same.update({carry.final: same.get(carry.next, carry.next) for carry in loop.carries})


def _temporaries(loop: Loop) -> list[Tensor]:
    """The values that belong to one iteration."""
    first = memories(loop.body)
    own = {s.target for s in statements(loop.body) if not isinstance(s, Update)}
    return [*own, *(tensor for tensor, root in first.items() if root in own)]


def _is_box(loop: Loop) -> bool:
    index, members, temporaries = loop.range.index, list(statements(loop.body)), _temporaries(loop)
    if not members or walk.variables(*bounds_of(inner.range for inner in loops(loop.body))).count(index):
        return False
    count = build.known(build.sub(loop.range.hi, loop.range.lo))
    used = [t.nbytes for s in members for t in (s.target, *walk.tensors(*s.expressions))]
    if temporaries and (count is None or count * max(t.nbytes for t in temporaries) > max(_MOST_BYTES, *used)):
        return False
    carried = [s for s in members if isinstance(s, Update) and s.target not in temporaries]
    if not all(any(walk.mentions(e, [index]) for e in s.subscripts) for s in carried):
        return False
    scop = Scop(Region(Kernel((), (loop,), frozenset())))
    (level,) = scop.region.body
    assert isinstance(level, Level)
    with contextlib.suppress(TooHard), bounded():
        return volume([loop.range]) > 1 and not scop.carried(level, set(scop.region.written) - set(temporaries))
    return False


class _Widening:
    def __init__(self, loop: Loop) -> None:
        self.index, over = loop.range.index, loop.range
        count = build.known(build.sub(over.hi, over.lo))
        self.range = over if count is None else Range.of(axis(over.index.name, count))
        self.given: dict[Expr, Expr] = {} if count is None else {over.index: build.add(over.lo, self.range.index)}
        self.wide = {t: Tensor(t.name, t.dtype, (count or 0, *t.shape)) for t in _temporaries(loop)}

    def steps(self, body: Iterable[Node]) -> Sequence[Step]:
        return [self._loop(step) if isinstance(step, Loop) else self._statement(step) for step in steps(body)]

    def _loop(self, loop: Loop) -> Loop:
        carries = (replace(c, **{name: self.wide.get(t, t) for name, t in vars(c).items()}) for c in loop.carries)
        return replace(loop, carries=tuple(carries), body=tuple(self.steps(loop.body)))

    def _load(self, node: Expr) -> Expr | None:
        if isinstance(node, Load) and node.tensor in self.wide:
            return Load(self.wide[node.tensor], (self.range.index, *node.subscripts))
        return None

    def _statement(self, step: Step) -> Step:
        assert not isinstance(step, Loop)
        s, position = step.rewritten(self._load, self.given), self.range.index
        if not isinstance(s, Update):
            return replace(s, target=self.wide[s.target], axes=(position, *s.axes))
        if s.target in self.wide:
            s = replace(s, target=self.wide[s.target], base=self.wide[s.base], subscripts=(position, *s.subscripts))
        return replace(s, ranges=(self.range, *s.ranges))
