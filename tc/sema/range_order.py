"""Ranges whose bounds use other indices: the order in which they nest, and what that makes of a statement."""

from __future__ import annotations

import graphlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TypeVar

from tc.ir import walk
from tc.ir.program import Range
from tc.sema.context import Frame
from tc.sema.ranges import Clause
from tc.sema.wording import shown
from tc.syntax import tree

_Item = TypeVar("_Item")


def bounding(frame: Frame, clauses: Mapping[str, Clause]) -> frozenset[str]:
    """The indices that the bounds use, which must be in no circle."""
    graph = {name: sorted(clause.uses.indices) for name, clause in clauses.items()}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        circle = error.args[1][::-1]
        clause = clauses[circle[0]]
        problem = f"the bounds of `{circle[0]}` depend on `{circle[0]}` itself: {' -> '.join(circle)}"
        raise frame.error(clause.spans[circle[1] not in clause.lo.uses.indices], problem) from None
    return frozenset(index for used in graph.values() for index in used)


def in_order(items: Sequence[_Item], needs: Callable[[_Item], Iterable[_Item]]) -> list[_Item]:
    """As they are given, except that each waits for those that it needs."""
    pending, done = list(items), []
    while pending:
        done.append(next(item for item in pending if not any(other in pending for other in needs(item))))
        pending.remove(done[-1])
    return done


def nested(ranges: Sequence[Range]) -> list[Range]:
    """In an order in which their loops can nest."""
    return in_order(ranges, lambda r: [other for other in ranges if other.index in walk.variables(r.lo, r.hi)])


def scatters(frame: Frame, statement: tree.Assignment, left: Collection[str], clauses: Mapping[str, Clause]) -> bool:
    """Whether the elements written follow a reduction index, or are too sparse to be reduced in a box around them."""
    ragged = {name: clause for name, clause in clauses.items() if name in left and clause.uses.indices}
    for name, clause in ragged.items():
        for index in sorted(clause.uses.indices.difference(left)) if statement.op.startswith("arg") else ():
            problem = f"`{name}` is on the left of `{statement.op}`, so its bounds cannot use `{shown(index)}`"
            raise frame.error(clause.spans[index not in clause.lo.uses.indices], f"{problem}; use a guard instead")
    is_sparse = any(clause.uses.reads or clause.uses.indices.difference(left) for clause in ragged.values())
    return is_sparse and not statement.op.startswith("arg")
