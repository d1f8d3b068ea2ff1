"""Finds the directions in which a loop's points would be independent, but for some totals that it only adds to."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from tc.ir import walk
from tc.ir.expr import Expr, Load, Op, Tensor, Var
from tc.ir.program import Loop, Reduce, Statement, Update, bounds_of, domain, loops, statements


class _Sets:
    def __init__(self) -> None:
        self._parents: dict[Hashable, Hashable] = {}

    def find(self, item: Hashable) -> Hashable:
        while self._parents.setdefault(item, item) != item:
            self._parents[item] = item = self._parents[self._parents[item]]
        return item

    def join(self, a: Hashable, b: Hashable) -> None:
        self._parents[self.find(a)] = self.find(b)


@dataclass(frozen=True)
class Total:
    """`adding` adds the result of `sum` to `values`, which nothing else in the loop reads or writes."""

    sum: Reduce
    adding: Statement
    values: Sequence[Tensor]


@dataclass(frozen=True)
class Direction:
    """Each statement but those that add to `totals` runs along it, and meets the others only at its own point."""

    extent: int
    indices: Mapping[Statement, Var]
    axes: Mapping[Tensor, int]  # of what the loop writes
    totals: Sequence[Total]


def _subscripts(statement: Statement) -> tuple[Expr, ...]:
    return statement.subscripts if isinstance(statement, Update) else statement.axes


def families(loop: Loop) -> list[list[Tensor]]:
    """What the loop writes, with the values that succeed each other together."""
    sets, found = _Sets(), defaultdict(list)
    linked = [tuple(vars(carry).values()) for own in loops([loop]) for carry in own.carries]
    linked += [(s.target, s.base) if isinstance(s, Update) else (s.target,) for s in statements([loop])]
    for first, *rest in linked:
        for tensor in rest:
            sets.join(tensor, first)
    for tensor in dict.fromkeys(tensor for own in linked for tensor in own):
        found[sets.find(tensor)].append(tensor)
    return list(found.values())


def _totals(members: Sequence[Statement], family: Mapping[Tensor, Sequence[Tensor]]) -> Iterable[Total]:
    def users(values: Sequence[Tensor]) -> list[Statement]:
        return [s for s in members if s.target in values or not set(values).isdisjoint(walk.tensors(*s.expressions))]

    for made in (s for s in members if isinstance(s, Reduce) and s.op == "add" and len(family[s.target]) == 1):
        match users([made.target]):
            case [_, adding] if not isinstance(adding, Reduce) and users(family[adding.target]) == [adding]:
                terms = adding.value.args if isinstance(adding.value, Op) and adding.value.name == "add" else ()
                loads = {load.tensor is made.target: load for load in terms if isinstance(load, Load)}
                is_plain = len(loads) == 2 and not (isinstance(adding, Update) and adding.op)
                others = walk.tensors(*adding.expressions[1:], *(s for e in loads.values() for s in e.subscripts))
                if is_plain and family.keys().isdisjoint(others):
                    old = loads[False]
                    if old.tensor in family[adding.target] and old.subscripts == _subscripts(adding):
                        yield Total(made, adding, family[adding.target])


def directions(loop: Loop) -> list[Direction]:
    members, groups = list(statements([loop])), families(loop)
    family = {tensor: group for group in groups for tensor in group}
    sets, crossed = _Sets(), set[Hashable]()
    for s in members:
        own = {r.index for r in domain(s) if r.constant}
        reads = [(load.tensor, load.subscripts) for load in walk.loads(*s.expressions) if load.tensor in family]
        for tensor, subscripts in [(s.target, _subscripts(s)), *reads]:
            for n, at in enumerate(subscripts):
                if isinstance(at, Var) and at in own and at.extent == tensor.shape[n]:
                    sets.join((s, at), (family[tensor][0], n))
                else:
                    crossed.add((family[tensor][0], n))
        crossed.update((s, index) for index in walk.variables(*bounds_of(domain(s))))
    carried = {carry.initial for carry in loop.carries}
    totals, found = [t for t in _totals(members, family) if not carried.isdisjoint(t.values)], []
    dimensions = [(group[0], n) for group in groups for n in range(len(group[0].shape))]
    excluded = set(map(sets.find, crossed))
    for root in dict.fromkeys(root for root in map(sets.find, dimensions) if root not in excluded):
        indices = {s: [r.index for r in domain(s) if sets.find((s, r.index)) == root] for s in members}
        axes = {t: [n for n in range(len(t.shape)) if sets.find((family[t][0], n)) == root] for t in family}
        summed = [t for t in totals if indices[t.sum] and not axes[t.sum.target] and not indices[t.adding]]
        spared = {tensor for t in summed for tensor in (t.sum.target, *t.values)}
        adding = {t.adding for t in summed}
        if all(len(own) == (t not in spared) for t, own in axes.items()) and all(
            len(own) == (s not in adding) for s, own in indices.items()
        ):
            index = {s: own[0] for s, own in indices.items() if own}
            extent = next(iter(index.values())).extent
            found.append(Direction(extent, index, {t: own[0] for t, own in axes.items() if own}, summed))
    return found
