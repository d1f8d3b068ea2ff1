"""Computes a large product again for each reader that runs along another axis, so that it need not be stored.

S(t,u) +=! Q(t,d) * K(u,d)                S(t,u) +=! Q(t,d) * K(u,d)
P(t,u) = f(S(t,u))                        A(t,e) +=! f(S(t,u)) * X(u,e)       one kernel, whose rows are t
A(t,e) +=! P(t,u) * X(u,e)        =>
B(u,e) +=! P(t,u) * Y(t,e)                S(t,u) +=! Q(t,d) * K(u,d)
                                          B(u,e) +=! f(S(t,u)) * Y(t,e)       and another, whose rows are u

A *chain* is some readers, with the maps written out in them, after their own copies of the products. Readers share a
chain for as long as the device has one kernel for it. The gradient of attention comes out as three.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from tc.analysis.contraction import Contraction, contraction_of, is_contraction
from tc.analysis.flash import comparisons
from tc.analysis.ties import UnionFind
from tc.diagnostics import Origin
from tc.fuse import graph, rules
from tc.fuse.axes import kernel_of
from tc.ir import build, walk
from tc.ir.expr import Tensor, axis, extents
from tc.ir.kernel import Kernel, written_out
from tc.ir.program import (
    Loop,
    Map,
    Program,
    Range,
    Reduce,
    Step,
    origins,
    reads,
    statements,
    steps,
    volume,
    writes,
)

_Reader = TypeVar("_Reader", Map, Reduce)
_SMALLEST = 256 << 10  # bytes; less than this stays in cache
_TIMES_THE_OPERANDS = 2  # that a product must be, in bytes
_MOST_NODES = 400


def recompute_products(
    program: Program, stored: Collection[Tensor], accepts: Callable[[Kernel], bool], same_bits: bool
) -> Program:
    """`stored` has the temporaries that reach memory as the program stands. It is returned if nothing can be done.

    `same_bits` says whether all the kernels that `accepts` takes sum a product in one order.
    """
    if not any(map(_is_large_product, statements(program.body))):
        return program

    def region(body: list[Step], outputs: Collection[Tensor]) -> list[Step]:
        for position, loop in enumerate(body):
            if isinstance(loop, Loop):
                inner = region(list(steps(loop.body)), [carry.next for carry in loop.carries])
                body[position] = loop if inner == list(loop.body) else replace(loop, body=tuple(inner))
        for family in _families(body, outputs):
            if any(tensor in stored for tensor in family):
                body = _Chaining(body, family, outputs, accepts).result(same_bits) or body
        return body

    body = region(list(steps(program.body)), program.outputs)
    return program if body == list(program.body) else replace(program, body=tuple(body))


def chain_length(body: Sequence[Step], first: int) -> int:
    """How many steps from there on are recomputed products, their readers and what lies between; or 0."""
    end = first
    while end < len(body) and isinstance(product := body[end], Reduce) and product.recomputed:
        end += 1
    products = {tensor for step in body[first:end] for tensor in writes(step)}
    readers = (n for n in range(end, len(body) if products else 0) if not products.isdisjoint(reads(body[n])))
    return max(readers, default=first - 1) + 1 - first


def is_pointwise(kernel: Kernel) -> bool:
    """Whether it is products and their epilogue, for which no special mapping is needed."""
    return not any(map(kernel.inner, kernel.statements)) and rules.refusal(kernel) is None


def _is_large_product(step: Step) -> bool:
    if not isinstance(step, Reduce) or step.target.nbytes < _SMALLEST or step.gives_position:
        return False
    is_large = step.target.nbytes > _TIMES_THE_OPERANDS * sum(tensor.nbytes for tensor in reads(step))
    return is_large and is_contraction(step) and not graph.is_checked(step)


def _families(body: Sequence[Step], outputs: Collection[Tensor]) -> list[set[Tensor]]:
    """Large products and the maps of them, in sets that no statement reads two of."""
    members: dict[Tensor, None] = {}
    joined = UnionFind()
    for step in body:
        sources = [tensor for tensor in reads(step) if tensor in members]
        is_map = isinstance(step, Map) and any(step.target.size == t.size for t in sources) and not step.value.checked
        if not isinstance(step, Loop) and (
            is_map if sources else _is_large_product(step) and step.target not in outputs
        ):
            members[step.target] = None
            sources.append(step.target)
        for tensor in sources:
            joined.tie(tensor, sources[0])
    families: dict[object, set[Tensor]] = {}
    for tensor in members:
        families.setdefault(joined.find(tensor), set()).add(tensor)
    return list(families.values())


@dataclass(frozen=True)
class _Unit:
    """Steps that stay together: one ordinary step, or the members of a chain."""

    steps: tuple[Step, ...]
    is_chain: bool = False

    @property
    def reads(self) -> set[Tensor]:
        return {tensor for step in self.steps for tensor in reads(step)}

    @property
    def writes(self) -> set[Tensor]:
        return {tensor for step in self.steps for tensor in writes(step)}


class _Chaining:
    def __init__(
        self, body: Sequence[Step], family: set[Tensor], outputs: Collection[Tensor], accepts: Callable[[Kernel], bool]
    ) -> None:
        self.body, self.family, self.outputs, self.accepts = body, family, outputs, accepts
        self.products: dict[Tensor, Reduce] = {}
        self.maps: dict[Tensor, Map] = {}  # in terms of the products
        self.roles: dict[Tensor, Contraction | None] = {}
        self.units: list[_Unit] = []

    def result(self, same_bits: bool) -> list[Step] | None:
        """`None` unless a second product comes to stream, and no product is left in memory."""
        kept = self.family.intersection(self.outputs)
        for step in self.body:
            if isinstance(step, Reduce) and step.target in self.family:
                self.products[step.target], self.roles[step.target] = step, contraction_of([step], step.axes)
            elif isinstance(step, Map) and step.target in self.family:
                self.maps[step.target] = self._written_out(step)
                self.units.append(_Unit((self.maps[step.target],)))
                if walk.count(self.maps[step.target].value) > _MOST_NODES:
                    return None
            elif self.family.isdisjoint(reads(step)) or not (isinstance(step, Reduce) and self._streams(step)):
                kept.update(self.family.intersection(reads(step)))
                self.units.append(_Unit((step,)))
        chains = [unit for unit in self.units if unit.is_chain]
        if not any(is_contraction(s) for unit in chains for s in statements(unit.steps)):
            return None
        # Another mapping may sum a product in another order, and then would not find the ties of its maximum.
        if any(t in self.products or comparisons(self.maps[t].value, self.products) for t in kept):
            return None
        members = statements(step for unit in chains for step in unit.steps)
        if not same_bits and any(comparisons(s.value, self.products) for s in members):
            return None
        found: list[Step] = []
        for unit in self.units:
            if unit.is_chain or not kept.isdisjoint(unit.writes):
                found += self._with_products(unit.steps)
            elif self.family.isdisjoint(unit.writes):
                found += unit.steps
        return found

    def _written_out(self, statement: _Reader) -> _Reader:
        sources: list[Origin] = origins(self.maps[tensor] for tensor in reads(statement) if tensor in self.maps)
        absorbed = tuple(dict.fromkeys((*sources, *statement.absorbed)))
        return replace(statement.rewritten(written_out(self.maps)), absorbed=absorbed)

    def _streams(self, reader: Reduce) -> bool:
        """Puts the reader in the latest chain that takes it, or in a new one."""
        if not (parts := self._along_one_side(self._written_out(reader))):
            return False
        earlier = [n for n, unit in enumerate(self.units) if unit.is_chain]
        if not any(self._joins(position, parts[0]) for position in reversed(earlier)):
            if not self._is_accepted(parts[:1]):
                return False
            self.units.append(_Unit((parts[0],), is_chain=True))
        self.units += (_Unit((merging,)) for merging in parts[1:])
        return True

    def _joins(self, position: int, reader: Reduce) -> bool:
        """The chain moves down to the reader, and what waits for the chain moves after it."""
        chain, before, after = self.units[position], list[_Unit](), list[_Unit]()
        waiting = chain.writes
        for unit in self.units[position + 1 :]:
            is_later = not waiting.isdisjoint(unit.reads)
            (after if is_later else before).append(unit)
            waiting |= unit.writes if is_later else set()
        needed, between = set(reads(reader)), list[Step]()
        for unit in reversed(after.copy()):
            if not needed.isdisjoint(unit.writes):
                if not isinstance(unit.steps[0], Map) or unit.steps[0].target in self.family:
                    return False
                between[:0] = unit.steps
                needed |= unit.reads
                after.remove(unit)
        members = (*chain.steps, *between, reader)
        if not self._is_accepted(members):
            return False
        self.units[position:] = [*before, _Unit(members, is_chain=True), *after]
        return True

    def _is_accepted(self, members: Sequence[Step]) -> bool:
        results = frozenset(s.target for s in members if isinstance(s, Reduce))
        return self.accepts(replace(kernel_of(self._with_products(members)), stored=results))

    def _with_products(self, members: Sequence[Step]) -> list[Step]:
        wanted = {tensor for step in members for tensor in reads(step)}
        products = [product for tensor, product in self.products.items() if tensor in wanted]
        copies = {product.target: replace(product.target) for product in products}
        made = (replace(p, target=copies[p.target], recomputed=True) for p in _of_one_depth(products))
        return [*made, *(graph.reading(step, copies) for step in members)]

    def _along_one_side(self, reader: Reduce) -> list[Reduce]:
        """A reduction over the rows or the columns alone, and then one of its results over any other index.

        So the heads of a group are summed afterwards, and each of them skips its own dead tiles.
        """
        load = next(load for load in walk.loads(reader.value) if load.tensor in self.products)
        product, roles = self.products[load.tensor], self.roles[load.tensor]
        at = dict(zip(product.axes, load.subscripts))
        sides = [{at[a] for a in side} for side in (roles.rows, roles.columns)] if roles else []
        along = [r for r in reader.ranges if any(r.index in side for side in sides)]
        if not along:
            return []
        main = max(reversed(along), key=lambda r: (not r.constant, volume([r])))
        (side,) = (side for side in sides if main.index in side)
        others = [r for r in reader.ranges if r is not main]
        small = max((tensor.size for tensor in reads(product)), default=0)
        if reader.target.size * volume(others) > _TIMES_THE_OPERANDS * small:
            others = [r for r in others if r.index not in side]
        if not others:
            return [reader]
        indices = tuple(r.index for r in others)
        if reader.gives_position or not all(r.constant and r.index in load.subscripts for r in others):
            return []
        axes, ranges = (*indices, *reader.axes), tuple(r for r in reader.ranges if r not in others)
        part = replace(reader, target=replace(reader.target, shape=extents(axes)), axes=axes, ranges=ranges)
        return [part, replace(reader, ranges=tuple(others), value=part.element, absorbed=(), operands=None)]


def _of_one_depth(products: Sequence[Reduce]) -> Iterator[Reduce]:
    """Products share a loop over the depth, so the shorter ones, as of a narrower head of values, get terms of 0."""
    plain = [p for p in products if p.op == "add" and len(p.ranges) == 1 and p.ranges[0].constant]
    depth = max((p.ranges[0].index.extent for p in plain), default=0)
    for product in products:
        old = product.ranges[0].index
        if product in plain and old.extent < depth:
            new = axis(old.name, depth)
            value = build.select(build.lt(new, old.extent), walk.substitute(product.value, {old: new}), 0)
            yield replace(product, ranges=(Range.of(new),), value=value)
        else:
            yield product
