"""Producer inlining: computes a pointwise value where it is read, if that costs less than storing it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from tc.analysis import costs
from tc.fuse import graph
from tc.ir import walk
from tc.ir.expr import Load, Tensor
from tc.ir.kernel import written_out
from tc.ir.program import (
    Loop,
    Map,
    Node,
    Program,
    Reduce,
    Statement,
    Step,
    evaluated_over,
    is_sort,
    origins,
    steps,
    volume,
)

_LARGEST = 300  # nodes; a larger value is left a statement, which bounds this pass's work and the nesting of guards


@dataclass(frozen=True)
class _Use:
    reader: Statement
    load: Load
    position: int
    evaluations: int


def inline_producers(program: Program) -> Program:
    body = _Inlining(program).region(program.body)
    return replace(program, body=tuple(graph.without_dead(body, program.outputs)))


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
            evaluations = trips * volume(evaluated_over(step))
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
            elif (isinstance(step, Reduce) and not is_sort(step)) or self._is_epilogue(step):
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
        cost = costs.arithmetic(value)
        if target in self.stored:
            return not loads and cost <= costs.FREE
        size = target.size * trips
        once = len(uses) == 1 and uses[0].evaluations <= size
        if self._is_epilogue(statement) and cost:
            return once and not isinstance(uses[0].reader, Reduce) and graph.visits_once(uses[0].reader, uses[0].load)
        # The keys of a top-k are made again for the few places that are gathered.
        gathered = any(is_sort(use.reader) for use in uses) and sum(use.evaluations for use in uses) <= 1.25 * size
        if once or gathered:
            return True
        return _recomputes_cheaply(target, cost, loads, uses, trips)


def _recomputes_cheaply(target: Tensor, cost: int, loads: list[Load], uses: list[_Use], trips: int) -> bool:
    size = max(1, target.size * trips)
    repeats = sum(use.evaluations for use in uses) / size
    if cost == 0 and len(loads) <= 4:
        return True  # a view, a padding or a concatenation
    if repeats >= 16 and not any(isinstance(use.reader, Reduce) for use in uses) and len(uses) <= 2:
        return cost <= costs.HIDDEN and len(loads) <= 4  # it is small beside its readers, and stays in cache
    # Two large operands read again cost more traffic than one stored result, and so do a stencil's reads.
    if sum(load.tensor.size * 8 > target.size for load in loads) > 1:
        return False
    return cost <= costs.FREE or (cost < costs.SLOW and cost * repeats <= costs.HIDDEN)
