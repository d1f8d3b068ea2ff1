"""The versions that a carried tensor goes through in a nest of loops, and which writes come after which accesses."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from tc.ir import walk
from tc.ir.expr import Expr, Tensor
from tc.ir.program import Carry, Loop, Node, Range, Statement, Update, domain, steps, writes
from tc.poly import dependences

Nest = tuple[Loop, ...]  # outermost first


@dataclass(frozen=True)
class Version:
    tensor: Tensor
    nest: Nest
    update: Update | None = None  # the one that makes it, unless it only enters or leaves a loop


def history(loop: Loop, carry: Carry, outer: Nest = ()) -> list[Version] | None:
    """In order. `None` unless each comes from the one before by an update."""
    nest = (*outer, loop)
    makers = {tensor: node for node in loop.body for tensor in writes(node)}
    found: list[Version] = []
    tensor = carry.next
    while tensor is not carry.current:
        maker = makers.get(tensor)
        if isinstance(maker, Update):
            found, tensor = [Version(tensor, nest, maker), *found], maker.base
        elif isinstance(maker, Loop):
            inner = next(c for c in maker.carries if c.final is tensor)
            if (inside := history(maker, inner, nest)) is None:
                return None
            found, tensor = [*inside, Version(tensor, nest), *found], inner.initial
        else:
            return None
    return [Version(tensor, nest), *found]


def points(nest: Nest, statement: Statement) -> tuple[Range, ...]:
    return (*(loop.range for loop in nest), *domain(statement))


def is_written_later(
    versions: Sequence[Version], seen: int, by: int, over: Sequence[Range], subscripts: Sequence[Expr]
) -> bool:
    """Whether the update that makes version `by` may change these elements after version `seen` has held them."""
    later = versions[by]
    if later.update is None:
        return False
    shared = itertools.takewhile(lambda pair: pair[0] is pair[1], zip(versions[seen].nest, later.nest))
    clock = [loop.range.index for loop, _ in shared]
    writing = points(later.nest, later.update)
    return dependences.overwrites(clock, writing, later.update.subscripts, over, subscripts, pending=by > seen)


def nested(body: Iterable[Node], nest: Nest = ()) -> Iterator[tuple[Nest, Statement]]:
    """Each statement, with the loops around it."""
    for step in steps(body):
        yield from nested(step.body, (*nest, step)) if isinstance(step, Loop) else [(nest, step)]


def copied(body: Iterable[Node], tensors: dict[Tensor, Tensor], given: walk.Given, fresh: bool = True) -> list[Node]:
    """The statements with other tensors and scalars. If `fresh`, they have new targets, which `tensors` is told of."""

    def written(tensor: Tensor) -> Tensor:
        return tensors.setdefault(tensor, replace(tensor) if fresh else tensor)

    made: list[Node] = []
    for step in steps(body):
        if isinstance(step, Loop):
            starts = [(tensors.get(c.initial, c.initial), written(c.current)) for c in step.carries]
            inner = tuple(copied(step.body, tensors, given, fresh))
            ends = [(tensors.get(c.next, c.next), written(c.final)) for c in step.carries]
            over = Range(step.range.index, *walk.rewrite_all([step.range.lo, step.range.hi], given=given))
            carries = tuple(type(c)(*start, *end) for c, start, end in zip(step.carries, starts, ends))
            made.append(replace(step, range=over, carries=carries, body=inner))
        else:
            statement = replace(step.rewritten(walk.loading(tensors), given), target=written(step.target))
            if isinstance(statement, Update):
                statement = replace(statement, base=tensors.get(statement.base, statement.base))
            made.append(statement)
    return made
