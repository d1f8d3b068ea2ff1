"""Traversals of expression graphs. None recurses: a flat sum can be thousands of nodes deep."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence

from tc.ir import build
from tc.ir.expr import Check, Expr, Load, Select, Tensor, Var

Rule = Callable[[Expr], Expr | None]  # what to put in the place of a node, if anything
Given = Mapping[Expr, Expr] | Mapping[Var, Expr]


def nodes(
    *roots: Expr, stop: Container[Expr] = (), children: Callable[[Expr], Sequence[Expr]] | None = None
) -> Iterator[Expr]:
    """Each node once, operands first and from the left, leaving out those in `stop` and all below them."""
    seen: set[Expr] = set()
    pending = [(root, False) for root in reversed(roots)]
    while pending:
        node, expanded = pending.pop()
        if expanded:
            yield node
        elif node not in seen and node not in stop:
            seen.add(node)
            pending.append((node, True))
            pending += [(child, False) for child in reversed(children(node) if children else node.children)]


def always_evaluated(node: Expr) -> Sequence[Expr]:
    """The children that are evaluated whenever the node is: of a `Select`, only its condition."""
    return node.children[:1] if isinstance(node, Select) else node.children


def outside_subscripts(node: Expr) -> Sequence[Expr]:
    """The children that are data: a `Load` has none."""
    return () if isinstance(node, Load) else node.children


def count(*roots: Expr) -> int:
    return sum(1 for _ in nodes(*roots))


def rewrite_all(roots: Iterable[Expr], rule: Rule | None = None, given: Given | None = None) -> list[Expr]:
    """Replaces the nodes in `given`, and rebuilds the rest from the leaves up, offering each rebuilt node to `rule`.

    Replacements are not themselves visited.
    """
    roots = list(roots)
    done: dict[Expr, Expr] = dict(given.items()) if given else {}
    for node in nodes(*roots, stop=given or ()):
        children = tuple(done[child] for child in node.children)
        rebuilt = node if children == node.children else build.remake(node, children)
        # Folding can hand back an operand, which the rule has seen already.
        done[node] = (rule(rebuilt) or rebuilt) if rule and type(rebuilt) is type(node) else rebuilt
    return [done[root] for root in roots]


def rewrite(root: Expr, rule: Rule) -> Expr:
    return rewrite_all([root], rule)[0]


def substitute(root: Expr, given: Given) -> Expr:
    return rewrite_all([root], given=given)[0] if given else root


def variables(*roots: Expr) -> list[Var]:
    return [node for node in nodes(*roots) if isinstance(node, Var)]


def loads(*roots: Expr) -> list[Load]:
    return [node for node in nodes(*roots) if isinstance(node, Load)]


def tensors(*roots: Expr) -> list[Tensor]:
    return list(dict.fromkeys(node.tensor for node in loads(*roots)))


def has_checks(*roots: Expr) -> bool:
    return any(root.checked for root in roots)


def mentions(e: Expr, indices: Iterable[Var]) -> bool:
    return not set(indices).isdisjoint(variables(e))


def reads_or_checks(e: Expr) -> bool:
    return any(isinstance(node, Load | Check) for node in nodes(e))


def stays_in_bounds(*roots: Expr) -> bool:
    """Whether their loads may be made outside their guards."""
    return all(build.in_bounds(load.subscripts, load.tensor.shape) for load in loads(*roots))


def is_harmless(*roots: Expr) -> bool:
    """Whether they may be evaluated anywhere: they stay in bounds, and report no error."""
    return not has_checks(*roots) and stays_in_bounds(*roots)


def loading(renamed: Mapping[Tensor, Tensor]) -> Rule:
    """A rule that reads other tensors in the place of some."""
    return lambda e: Load(renamed[e.tensor], e.subscripts) if isinstance(e, Load) and e.tensor in renamed else None
