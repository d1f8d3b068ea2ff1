"""Follows SSA values back through the updates that made them."""

from collections.abc import Iterable

from tc.ir.expr import Tensor
from tc.ir.program import Call, Loop, Node, Program, Update, lineage


def parents(body: Iterable[Node]) -> dict[Tensor, Tensor]:
    """For each tensor that is another with some elements changed, that other.

    The chain from a loop's final value runs back through its body, if updates alone lead round.
    """
    found: dict[Tensor, Tensor] = {}
    for node in body:
        match node:
            case Update():
                found[node.target] = node.base
            case Call():
                found.update(zip(node.updates, (view.tensor for view in node.updated_views)))
            case Loop():
                inner = parents(node.body)
                for carry in node.carries:
                    steps = lineage(carry.next, inner)
                    if steps[-1] is carry.current:
                        found.update(zip([carry.final, *steps], [*steps, carry.initial]))
    return found


def in_place(program: Program) -> frozenset[Tensor]:
    """Every value of those `inout` parameters that are only ever updated, never replaced."""
    parent = parents(program.body) if program.updates else {}
    chains = [(parameter, lineage(final, parent)) for parameter, final in program.updates]
    return frozenset(tensor for parameter, steps in chains if steps[-1] is parameter for tensor in steps)
