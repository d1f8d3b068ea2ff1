"""Finds the tensors of a widened program that need exist only within their lengths, once it has been rewritten.

Rewrites make new tensors and give old ones new uses, so nothing is taken over from before them. An axis is offered
each length that has its capacity, and keeps the first that provably holds every read that matters.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tc.analysis import bounds
from tc.diagnostics import NeedsExactSizes
from tc.ir import build, walk
from tc.ir.expr import Check, Expr, Load, Tensor
from tc.ir.program import Loop, Map, Node, Program, Reduce, Statement, Step, Update, bounds_of, loops, statements, steps
from tc.sizes.widen import Widened

Lengths = dict[Tensor, tuple[Expr, ...]]


def trim(program: Program, widened: Widened, storage: Mapping[Tensor, Tensor]) -> tuple[Program, Lengths]:
    """The program with no work at idle points, and the lengths of each memory that is shorter than its capacity."""
    trimmer = _Trimmer(program, widened, storage)
    members = list(_in_loops(program.body, ()))[::-1]
    counts = [load for loop in loops(program.body) for load in walk.loads(*bounds_of([loop.range]))]
    for load in counts:
        trimmer.hold(load, ())
    while sum(trimmer.hold(load, around + given) for s, around in members for load, given in trimmer.reads(s)):
        pass  # a loop carries a withdrawal back to the statements after it
    lengths = {root: tuple(own[0] for own in offers) for root, offers in trimmer.offers.items()}
    shorter = {root: own for root, own in lengths.items() if walk.variables(*own)}
    return replace(program, body=tuple(trimmer.restricted(program.body))), shorter


def _in_loops(body: Sequence[Node], around: tuple[Expr, ...]) -> Iterator[tuple[Statement, tuple[Expr, ...]]]:
    """Each statement, with what the loops around it say of their variables."""
    for step in steps(body):
        if isinstance(step, Loop):
            yield from _in_loops(step.body, (*around, *bounds.limits(step.range.index, step.range)))
        else:
            yield step, around


class _Trimmer:
    def __init__(self, program: Program, widened: Widened, storage: Mapping[Tensor, Tensor]) -> None:
        self.storage = storage
        self.known = list(dict.fromkeys(n for shape in widened.lengths.values() for n in shape if walk.variables(n)))
        self.offers: dict[Tensor, list[list[Expr]]] = {}  # for each axis of a memory; the first is being tried
        before = widened.program
        pairs = [*zip(program.parameters, before.parameters), *zip(program.outputs, before.outputs, strict=True)]
        for new, old in pairs:
            if isinstance(new, Tensor) and isinstance(old, Tensor):
                own = [[length] for length in widened.lengths[old]]
                if self.offers.setdefault(storage.get(new, new), own) != own:
                    raise NeedsExactSizes("two of its arrays share memory but not lengths")
        written = {storage.get(s.target, s.target) for s in statements(program.body)}
        self.inputs = {p for p in program.parameters if p not in written}  # beyond their lengths they hold zeros

    def _offers(self, tensor: Tensor) -> list[list[Expr]]:
        root = self.storage.get(tensor, tensor)
        if root.shape != tensor.shape:
            raise NeedsExactSizes("tensors of different shapes share memory")
        if root not in self.offers:
            self.offers[root] = [[*(n for n in self.known if n.bounds[1] == e), build.const(e)] for e in root.shape]
        return self.offers[root]

    def _inside(self, tensor: Tensor, subscripts: Sequence[Expr]) -> list[Expr]:
        pairs = zip(subscripts, self._offers(tensor))
        return [build.lt(at, offers[0]) for at, offers in pairs if build.known(offers[0]) is None]

    def live(self, statement: Statement) -> list[Expr]:
        """Conditions without which a point neither stores nor reports anything."""
        written = statement.subscripts if isinstance(statement, Update) else statement.axes
        inside = self._inside(statement.target, written)
        if not walk.has_checks(*statement.expressions):
            return inside
        checks = [guards for node, guards in _guarded(statement) if isinstance(node, Check)]
        return [c for c in inside if all(bounds.implies(guards, c) for guards in checks)]

    def reads(self, statement: Statement) -> Iterator[tuple[Load, tuple[Expr, ...]]]:
        live = self.live(statement)
        for node, guards in _guarded(statement):
            if isinstance(node, Load) and node.tensor not in self.inputs:
                # What decides whether a point is live is read at the others too.
                yield node, (*(c for c in live if node not in walk.loads(c)), *guards)

    def hold(self, load: Load, given: tuple[Expr, ...]) -> bool:
        """Withdraws the lengths that the read may exceed, and tells whether there were any."""
        changed = False
        for at, offers in zip(load.subscripts, self._offers(load.tensor)):
            while build.known(offers[0]) is None and not bounds.implies(given, build.lt(at, offers[0])):
                if len(offers) == 1:
                    raise NeedsExactSizes(f"{load.tensor.name} may be read beyond its length")
                del offers[0]
                changed = True
        return changed

    def restricted(self, body: Sequence[Node]) -> Iterator[Step]:
        for step in steps(body):
            if isinstance(step, Loop):
                yield replace(step, body=tuple(self.restricted(step.body)))
            elif isinstance(step, Map | Reduce) and (live := self.live(step)):
                yield replace(step, needed=build.both(*dict.fromkeys([*live, *build.conjuncts(step.needed)])))
            else:
                yield step


def _guarded(statement: Statement) -> Iterator[tuple[Expr, tuple[Expr, ...]]]:
    """Each node, with conditions that hold wherever its value matters."""
    ranges = () if isinstance(statement, Map) else statement.ranges
    inside = [c for r in ranges if not r.constant for c in bounds.limits(r.index, r)]
    if isinstance(statement, Update):
        acting = [*inside, *bounds.conjuncts(statement.predicate)]
        roots = [(statement.predicate, inside), *((e, acting) for e in (statement.value, *statement.subscripts))]
    else:
        roots = [(statement.needed, []), (statement.value, [*inside, *bounds.conjuncts(statement.needed)])]
    for root, given in [*roots, *((end, []) for end in bounds_of(ranges))]:
        yield from ((node, (*given, *guards)) for node, guards in bounds.guarded_nodes(root))
