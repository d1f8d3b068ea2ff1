"""Activity analysis and dead-code elimination: what needs an adjoint, and what has to be computed at all."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from tc.autodiff.derivatives import FLAT
from tc.ir import walk
from tc.ir.expr import Expr, Load, Op, Select, Tensor
from tc.ir.program import Loop, Node, Statement, Update, reads

Graph = Mapping[Tensor, Sequence[Tensor]]


def smooth_operands(node: Expr) -> tuple[Expr, ...]:
    """The operands that a gradient can reach."""
    if isinstance(node, Load) or (isinstance(node, Op) and node.name in FLAT):
        return ()
    operands = node.children[1:] if isinstance(node, Select) else node.children
    return tuple(operand for operand in operands if operand.dtype.is_float)


def _smooth_reads(statement: Statement) -> list[Tensor]:
    if not statement.target.dtype.is_float:
        return []
    found = [node.tensor for node in walk.nodes(statement.value, children=smooth_operands) if isinstance(node, Load)]
    return [*found, statement.base] if isinstance(statement, Update) else found


def sources(body: Iterable[Node], read: Callable[[Statement], list[Tensor]] = reads) -> dict[Tensor, list[Tensor]]:
    """What each value is made from, inside loops too."""
    graph: dict[Tensor, list[Tensor]] = {}
    for node in body:
        if isinstance(node, Loop):
            graph |= sources(node.body, read)
            for carry in node.carries:
                graph[carry.current] = graph[carry.final] = [carry.initial, carry.next]
        else:
            assert isinstance(node, Statement), "calls are inlined before differentiation"
            graph[node.target] = read(node)
    return graph


def reach(graph: Graph, starts: Iterable[Tensor], stops: Container[Tensor] = ()) -> set[Tensor]:
    """`starts`, and all that they lead to without going on from one of `stops`."""
    found = set(starts)
    pending = list(found)
    while pending:
        tensor = pending.pop()
        fresh = set() if tensor in stops else set(graph.get(tensor, ())) - found
        found |= fresh
        pending += fresh
    return found


def inverted(graph: Graph) -> dict[Tensor, list[Tensor]]:
    readers: dict[Tensor, list[Tensor]] = defaultdict(list)
    for target, inputs in graph.items():
        for tensor in inputs:
            readers[tensor].append(target)
    return readers


def varied(body: Sequence[Node], inputs: Iterable[Tensor]) -> set[Tensor]:
    """The values that a differentiable path leads to from one of `inputs`."""
    return reach(inverted(sources(body, _smooth_reads)), inputs)


def active(body: Sequence[Node], inputs: Iterable[Tensor], outputs: Iterable[Tensor]) -> set[Tensor]:
    """The values on a differentiable path from one of `inputs` to one of `outputs`."""
    graph = sources(body, _smooth_reads)
    return reach(inverted(graph), inputs) & reach(graph, outputs)


def needed(body: Sequence[Node], outputs: Iterable[Tensor], given: Sequence[Tensor] = ()) -> list[Node]:
    """The part of `body` that makes `outputs` from `given`. A bounds check does not keep a statement."""
    return list(_only(body, reach(sources(body), outputs, set(given)).difference(given)))


def _only(body: Iterable[Node], live: Container[Tensor]) -> Iterator[Node]:
    for node in body:
        if isinstance(node, Loop):
            carries = tuple(carry for carry in node.carries if carry.current in live or carry.final in live)
            inner = tuple(_only(node.body, live))
            if carries or inner:
                yield replace(node, carries=carries, body=inner)
        elif isinstance(node, Statement) and node.target in live:
            yield node
