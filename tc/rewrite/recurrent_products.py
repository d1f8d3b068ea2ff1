"""Makes each step of a recurrent layer one kernel: a product with the state, whose epilogue makes the next state.

Two things stand in the way. The gates are slices of one product, so an element of the state needs several of its
elements: the product is cut into siblings. And the state cannot be overwritten while other blocks still multiply by it:
the steps are written out in pairs, the first of which puts the state in a second buffer.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from tc.analysis.contraction import is_contraction
from tc.ir import build, walk
from tc.ir.expr import Expr, Load, Tensor, Var, axis
from tc.ir.program import (
    Loop,
    Map,
    Node,
    Program,
    Range,
    Reduce,
    Statement,
    Step,
    Update,
    copied,
    is_whole,
    reads,
    statements,
    steps,
)
from tc.options import Gpu
from tc.rewrite.device import Device

_MOST_SLICES = 4
_LEAST_WEIGHTS = 1 << 16  # with fewer, a block for each sequence runs the whole loop
_MOST_STATEMENTS = 24


def recurrent_products(program: Program, device: Device) -> Program:
    pays = isinstance(device.target, Gpu) and device.options.fuse  # a CPU's launches cost next to nothing
    return replace(program, body=tuple(_region(program.body))) if pays else program


def _region(body: Iterable[Node]) -> Iterator[Step]:
    for step in steps(body):
        if not isinstance(step, Loop):
            yield step
        elif _is_recurrent(step):
            yield from _in_pairs(step, _sliced(list(statements([step])), [carry.next for carry in step.carries]))
        else:
            yield replace(step, body=tuple(_region(step.body)))


def _is_recurrent(loop: Loop) -> bool:
    """Whether it has a known length, and its products are all of a state that each step replaces."""
    if any(isinstance(step, Loop) for step in loop.body) or len(loop.body) > _MOST_STATEMENTS:
        return False
    members, states = list(statements([loop])), _replaced(loop)
    products = [s for s in members if isinstance(s, Reduce)]
    recurrent = all(s.op == "add" and is_contraction(s) and not states.isdisjoint(reads(s)) for s in products)
    large = sum(t.size for s in products for t in reads(s) if t not in states) >= _LEAST_WEIGHTS
    return recurrent and large and (build.known(build.sub(loop.range.hi, loop.range.lo)) or 0) >= 2


def _replaced(loop: Loop) -> set[Tensor]:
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


# Slices


def _sliced(body: list[Statement], needed: Sequence[Tensor]) -> list[Statement]:
    """Cuts each value that is read only in slices, from the last back, so that the cuts reach the products."""
    for position in reversed(range(len(body))):
        s, later = body[position], body[position + 1 :]
        if (
            isinstance(s, Update)
            or s.target in needed
            or any(isinstance(u, Update) and u.base is s.target for u in later)
        ):
            continue
        loads = [load for reader in later for load in walk.loads(*reader.expressions) if load.tensor is s.target]
        for n in range(len(s.axes)):
            if loads and not walk.has_checks(*s.expressions) and (length := _slice_length(loads, n)):
                body[position:] = _cut(s, n, length, later)
                break
    return body


def _slice_length(loads: Sequence[Load], n: int) -> int | None:
    """If subscript `n` is always an axis of one length plus a multiple of that, and a few such make up the whole."""
    whole, forms = loads[0].tensor.shape[n], [build.linear(load.subscripts[n]) for load in loads]
    terms = {(term.bounds, factor) for form in forms for term, factor in form.terms.items()}
    if len(terms) != 1 or any(len(form.terms) != 1 for form in forms):
        return None
    (((least, most), factor),) = terms
    length = most + 1
    starts = {form.constant for form in forms}
    few = least == 0 and factor == 1 and 1 < length < whole <= _MOST_SLICES * length
    return length if few and whole % length == 0 and starts == set(range(0, whole, length)) else None


def _cut(s: Map | Reduce, n: int, length: int, later: Sequence[Statement]) -> list[Statement]:
    own, shape = axis(s.axes[n].name, length), (*s.target.shape[:n], length, *s.target.shape[n + 1 :])
    slices = [
        replace(
            s.rewritten(given={s.axes[n]: build.add(own, start)}),
            target=replace(s.target, shape=shape),
            axes=(*s.axes[:n], own, *s.axes[n + 1 :]),
        )
        for start in range(0, s.target.shape[n], length)
    ]

    def from_slice(node: Expr) -> Expr | None:
        if not isinstance(node, Load) or node.tensor is not s.target:
            return None
        at, start = list(node.subscripts), build.linear(node.subscripts[n]).constant
        at[n] = build.sub(at[n], start)
        return build.load(slices[start // length].target, at)

    return [*slices, *(reader.rewritten(from_slice) for reader in later)]


# Two buffers


def _in_pairs(loop: Loop, body: Sequence[Statement]) -> Iterator[Step]:
    count = build.known(build.sub(loop.range.hi, loop.range.lo)) or 0
    pair, states = axis(loop.range.index.name, count // 2), _replaced(loop)
    first = build.add(loop.range.lo, build.mul(build.subscript(pair), 2), count % 2)
    start = {carry.current: carry.current for carry in loop.carries}
    even, middle = _step(loop, body, first, start, start, states)
    bases = {current: current if current in states else value for current, value in middle.items()}
    odd, end = _step(loop, body, build.add(first, 1), middle, bases, set())
    carries = tuple(replace(carry, next=end[carry.current]) for carry in loop.carries)
    if count % 2:  # the odd step out comes first
        state = {carry.current: carry.initial for carry in carries}
        early, state = _step(loop, body, loop.range.lo, state, state, set())
        yield from early
        carries = tuple(replace(carry, initial=state[carry.current]) for carry in carries)
    yield Loop(Range.of(pair), carries, (*even, *odd), loop.origin)


def _step(
    loop: Loop,
    body: Sequence[Statement],
    time: Expr,
    state: dict[Tensor, Tensor],
    bases: dict[Tensor, Tensor],
    elsewhere: set[Tensor],
) -> tuple[list[Statement], dict[Tensor, Tensor]]:
    """One step from `state`, which updates `bases`, but for the states that go `elsewhere`; and the state after it."""
    now, made = dict(state), []
    for original in body:
        s = original.rewritten(walk.loading(now), {loop.range.index: time})
        if isinstance(s, Update):
            s = (s.base in elsewhere and _as_map(s)) or replace(s, base=bases.get(s.base) or now.get(s.base, s.base))
        s = replace(s, target=replace(s.target))
        now[original.target] = copied(s) or s.target
        made += [] if copied(s) else [s]
    return made, {carry.current: now.get(carry.next, carry.next) for carry in loop.carries}
