"""Cuts a long loop into segments, so that its gradient stores a state for each segment and repeats the steps between.

for t in 0:2000 { ... }        =>        for s in 0:40 { for u in 0:50 { t = 50 * s + u  ... } }

Nothing more is needed, because the backward pass of any loop replays the loops inside it.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from tc.autodiff.versions import copied
from tc.ir import build, walk
from tc.ir.expr import Expr, Tensor, Var
from tc.ir.program import Loop, Node, Program, Range, bounds_of, steps

LARGEST_TAPE = 128 << 20  # bytes, unless the arguments and results are larger
_SHORTEST = 16  # steps; the checkpoints and one segment of fewer would take more than half of their tape


def tape_limit(program: Program) -> int:
    tensors = [*(p for p in program.parameters if isinstance(p, Tensor)), *program.outputs]
    return max(LARGEST_TAPE, sum(tensor.nbytes for tensor in tensors))


def deciding_scalars(body: Iterable[Node], chosen: Container[Var], outer: Sequence[Range] = ()) -> set[Var]:
    """The launch scalars that the lengths of the `chosen` loops depend on, or those of the loops around or in them."""
    found: set[Var] = set()
    for loop in (node for node in body if isinstance(node, Loop)):
        nest = (*outer, loop.range)
        if any(r.index in chosen for r in nest):
            indices = {r.index for r in nest}
            used = set(walk.variables(build.sub(loop.range.hi, loop.range.lo)))
            found |= used if used.isdisjoint(indices) else set(walk.variables(*bounds_of(nest))) - indices
        found |= deciding_scalars(loop.body, chosen, nest)
    return found


def with_lengths(body: Iterable[Node], values: Mapping[Expr, Expr], moved: walk.Given | None = None) -> Iterator[Node]:
    """The loops run for these values of launch scalars. `moved` has the new variables of the loops around them."""
    for step in steps(body):
        if isinstance(step, Loop):
            given: dict[Expr, Expr] = dict(moved.items()) if moved else {}
            ends = walk.rewrite_all(bounds_of([step.range]), given={**given, **values})
            over = Range.between(step.range.index.name, *ends)
            inner = with_lengths(step.body, values, given | {step.range.index: over.index})
            yield replace(step, range=over, body=tuple(inner))
        else:
            yield step.rewritten(given=moved) if moved else step


def segmented(body: Iterable[Node], chosen: Container[Var]) -> Iterator[Node]:
    """Cuts the loops whose variables are `chosen`."""
    for node in body:
        if isinstance(node, Loop):
            loop = replace(node, body=tuple(segmented(node.body, chosen)))
            length = build.known(build.sub(loop.range.hi, loop.range.lo)) or 0
            yield from _cut(loop, length) if loop.range.index in chosen and length >= _SHORTEST else [loop]
        else:
            yield node


def _cut(loop: Loop, length: int) -> Iterator[Loop]:
    root = math.isqrt(length)
    count = next((n for n in range(root, root // 2, -1) if length % n == 0), root)  # without a remainder, if near
    span, rest = divmod(length, count)
    segments = Range.between(f"{loop.range.index.name}_segment", build.const(0), build.const(count))
    starts = [replace(carry.current) for carry in loop.carries]
    inner = _stretch(loop, build.mul(segments.index, span), span, starts, [replace(c.final) for c in loop.carries])
    ends = [replace(carry.final) if rest else carry.final for carry in loop.carries]
    carries = zip(loop.carries, starts, inner.carries, ends)
    yield Loop(segments, tuple(type(c)(c.initial, s, i.final, e) for c, s, i, e in carries), (inner,), loop.origin)
    if rest:
        yield _stretch(loop, build.const(count * span), rest, ends, [carry.final for carry in loop.carries])


def _stretch(loop: Loop, first: Expr, length: int, starts: Sequence[Tensor], ends: Sequence[Tensor]) -> Loop:
    """A copy of the loop that runs `length` of its steps."""
    # Promising a single value would let the variable fold away, and turn ranges that vary into constant ones.
    over = Range(Var(loop.range.index.name, within=(0, max(2, length))), build.const(0), build.const(length))
    tensors = {carry.current: replace(carry.current) for carry in loop.carries}
    body = copied(loop.body, tensors, {loop.range.index: build.add(loop.range.lo, first, over.index)})
    carries = zip(starts, loop.carries, ends)
    made = tuple(type(c)(start, tensors[c.current], tensors.get(c.next, c.next), end) for start, c, end in carries)
    return replace(loop, range=over, carries=made, body=tuple(body))
