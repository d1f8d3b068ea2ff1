"""Writes out a loop's steps in pairs, where each step replaces a state that it reads at other points than it writes.

for k { D = f(D) }        =>        for k by 2 { E = f(D)   D = f(E) }

In place, every step would write a temporary and copy it back.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from tc.ir import build, walk
from tc.ir.expr import Expr, Tensor, Var, axis
from tc.ir.program import (
    Loop,
    Map,
    Node,
    Program,
    Range,
    Statement,
    Step,
    Update,
    copied,
    is_whole,
    statements,
    steps,
)
from tc.rewrite.device import Device

_SMALLEST_BYTES = 128 << 10  # a smaller state is copied in shared memory or the first caches
_MOST_STATEMENTS = 24


def two_buffers(program: Program, device: Device) -> Program:
    return replace(program, body=tuple(_region(program.body))) if device.options.fuse else program


def _region(body: Iterable[Node]) -> Iterator[Step]:
    for step in steps(body):
        if not isinstance(step, Loop):
            yield step
        elif can_pair(step) and _copies_back(step):
            yield from in_pairs(step, list(statements([step])))
        else:
            yield replace(step, body=tuple(_region(step.body)))


def can_pair(loop: Loop) -> bool:
    flat = not any(isinstance(step, Loop) for step in loop.body) and len(loop.body) <= _MOST_STATEMENTS
    return flat and (build.known(build.sub(loop.range.hi, loop.range.lo)) or 0) >= 2


def _copies_back(loop: Loop) -> bool:
    states = {state for state in replaced(loop) if state.nbytes >= _SMALLEST_BYTES}
    updates = (s for s in statements([loop]) if isinstance(s, Update) and s.base in states)
    return any(e.tensor is u.base and e.subscripts != u.subscripts for u in updates for e in walk.loads(u.value))


def replaced(loop: Loop) -> set[Tensor]:
    """The carried values that one update overwrites whole."""
    updates = {(s.base, s.target) for s in statements([loop]) if isinstance(s, Update) and _as_map(s)}
    return {carry.current for carry in loop.carries if (carry.current, carry.next) in updates}


def _as_map(update: Update) -> Map | None:
    whole = len(update.axes) == len(update.ranges) and not update.op and update.predicate is build.TRUE
    axes = tuple(s if isinstance(s, Var) else axis("i", 1) for s in update.subscripts)
    distinct = {a for a in axes if a.within != (0, 1)} == set(update.axes) and len(set(axes)) == len(axes)
    if whole and distinct and is_whole(update.target.shape, axes, update.subscripts):
        return Map(replace(update.target), axes, update.value, update.origin, update.absorbed)
    return None


def in_pairs(loop: Loop, body: Sequence[Statement]) -> Iterator[Step]:
    count = build.known(build.sub(loop.range.hi, loop.range.lo)) or 0
    pair, states = axis(loop.range.index.name, count // 2), replaced(loop)
    first = build.add(loop.range.lo, build.mul(build.subscript(pair), 2), count % 2)
    start = {carry.current: carry.current for carry in loop.carries}
    homes = {carry.next: carry.current for carry in loop.carries if carry.current in states}
    even, middle = _step(loop, body, first, start, dict.fromkeys(homes))
    odd, end = _step(loop, body, build.add(first, 1), middle, homes)
    carries = tuple(replace(carry, next=end[carry.current]) for carry in loop.carries)
    if count % 2:  # the odd step out comes first
        state = {carry.current: carry.initial for carry in carries}
        early, state = _step(loop, body, loop.range.lo, state, {})
        yield from early
        carries = tuple(replace(carry, initial=state[carry.current]) for carry in carries)
    yield Loop(Range.of(pair), carries, (*even, *odd), loop.origin)


def _step(
    loop: Loop, body: Sequence[Statement], time: Expr, state: dict[Tensor, Tensor], into: Mapping[Tensor, Tensor | None]
) -> tuple[list[Statement], dict[Tensor, Tensor]]:
    """One step from `state`, and the state after it. `into` says what some whole updates overwrite, if anything."""
    now, made = dict(state), []
    for original in body:
        s = original.rewritten(walk.loading(now), {loop.range.index: time})
        if isinstance(s, Update):
            base = into.get(s.target, now.get(s.base, s.base))
            s = replace(s, base=base) if base else _as_map(s) or s
        s = replace(s, target=replace(s.target))
        now[original.target] = copied(s) or s.target
        made += [] if copied(s) else [s]
    return made, {carry.current: now.get(carry.next, carry.next) for carry in loop.carries}
