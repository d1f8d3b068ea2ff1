"""Producer inlining: computes a pointwise value where it is read, if that costs less than storing it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from tc.fuse import graph
from tc.ir import walk
from tc.ir.expr import Cast, Expr, Load, Op, Select, Tensor
from tc.ir.kernel import written_out
from tc.ir.program import Loop, Map, Node, Program, Reduce, Statement, Step, domain, origins, steps, volume
from tc.ir.words import MATH

_LARGEST = 300  # nodes; a larger value is left a statement, which bounds this pass's work and the nesting of guards
_CHEAP_MATH = frozenset({"fabs", "fmax", "fmin", "fma", "floor", "ceil", "trunc", "copysign"})
_SLOW = 10  # what a division or a transcendental function costs, in additions
_FREE = 2  # operations that are worth doing however often the value is read
_HIDDEN = 48  # operations that the time to move one element to memory and back would hide


@dataclass(frozen=True)
class _Use:
    reader: Statement
    load: Load
    position: int
    evaluations: int


def inline_producers(program: Program) -> Program:
    body = _Inlining(program).region(program.body)
    return replace(program, body=tuple(graph.without_dead(body, program.outputs)))


def _cost(value: Expr) -> int:
    """Operations on data. Those on subscripts, and the guards of a padded read, come with any access."""
    data: set[Expr] = set()
    cost = 0
    for node in walk.nodes(value, children=walk.outside_subscripts):
        operands = walk.always_evaluated(node)
        if isinstance(node, Load) or node.dtype.is_float or not data.isdisjoint(node.children):
            data.add(node)
        if isinstance(node, Op | Select) and not data.isdisjoint(operands):
            slow = isinstance(node, Op) and (node.name in ("div", "mod") or node.name in MATH.keys() - _CHEAP_MATH)
            cost += _SLOW if slow else 1
        cost += isinstance(node, Cast) and node.dtype.bits < node.value.dtype.bits and node.value in data
    return cost


class _Inlining:
    def __init__(self, program: Program) -> None:
        self.uses: dict[Tensor, list[_Use]] = defaultdict(list)
        self.overwritten: dict[Tensor, int] = {}  # where a value's memory is taken over
        self.stored = set(program.outputs)
        self.position = 0
        self._survey(program.body, 1)
        self.replaced: dict[Tensor, Map] = {}
        self.reduced: set[Tensor] = set()  # what a reduction's kernel will hold in registers

    def _survey(self, body: Iterable[Node], trips: int) -> None:
        for step in steps(body):
            self.position += 1
            for tensor in graph.consumed(step):
                self.overwritten.setdefault(tensor, self.position)
                self.stored.add(tensor)
            if isinstance(step, Loop):
                self.stored.update(carry.next for carry in step.carries)
                self._survey(step.body, trips * volume([step.range]))
                continue
            evaluations = trips * volume(domain(step))
            for load in walk.loads(*step.expressions):
                self.uses[load.tensor].append(_Use(step, load, self.position, evaluations))

    def region(self, body: Iterable[Node], trips: int = 1) -> Iterator[Step]:
        for step in steps(body):
            if isinstance(step, Loop):
                yield replace(step, body=tuple(self.region(step.body, trips * volume([step.range]))))
                continue
            if inlined := [self.replaced[t] for t in walk.tensors(*step.expressions) if t in self.replaced]:
                absorbed = dict.fromkeys(origins(inlined))
                step = step.rewritten(written_out(self.replaced))
                step = replace(step, absorbed=tuple(absorbed)[-_LARGEST:])
            if isinstance(step, Map) and self._is_worth_it(step, trips):
                self.replaced[step.target] = step
                if step.target not in self.stored:
                    continue
            elif isinstance(step, Reduce) or self._is_epilogue(step):
                self.reduced.add(step.target)
            yield step

    def _is_epilogue(self, statement: Statement) -> bool:
        """Whether it finishes a reduction element by element, which the reduction's kernel does for nothing."""
        loads = (load for load in walk.loads(statement.value) if load.tensor in self.reduced)
        return any(load.tensor.size == statement.target.size and graph.visits_once(statement, load) for load in loads)

    def _is_worth_it(self, statement: Map, trips: int) -> bool:
        target, value, uses = statement.target, statement.value, self.uses[statement.target]
        nodes = list(walk.nodes(value))
        loads = [node for node in nodes if isinstance(node, Load)]
        if not uses or len(nodes) > _LARGEST:
            return False
        if any(self.overwritten.get(load.tensor, self.position) < uses[-1].position for load in loads):
            return False  # it would need a copy of what has been updated since
        if walk.has_checks(value) and not any(graph.reads_all(use.reader, use.load) for use in uses):
            return False  # an element that nothing reads must still fail its check
        cost = _cost(value)
        if target in self.stored:
            return not loads and cost <= _FREE
        once = len(uses) == 1 and uses[0].evaluations <= target.size * trips
        if self._is_epilogue(statement) and cost:
            return once and not isinstance(uses[0].reader, Reduce) and graph.visits_once(uses[0].reader, uses[0].load)
        if once:
            return True
        return _recomputes_cheaply(target, cost, loads, uses, trips)


def _recomputes_cheaply(target: Tensor, cost: int, loads: list[Load], uses: list[_Use], trips: int) -> bool:
    size = max(1, target.size * trips)
    repeats = sum(use.evaluations for use in uses) / size
    if cost == 0 and len(loads) <= 4:
        return True  # a view, a padding or a concatenation
    if repeats >= 16 and not any(isinstance(use.reader, Reduce) for use in uses) and len(uses) <= 2:
        return cost <= _HIDDEN and len(loads) <= 4  # it is small beside its readers, and stays in cache
    # Two large operands read again cost more traffic than one stored result, and so do a stencil's reads.
    if sum(load.tensor.size * 8 > target.size for load in loads) > 1:
        return False
    return cost <= _FREE or (cost < _SLOW and cost * repeats <= _HIDDEN)
