"""Traversals of expression graphs. None recurses: a flat sum can be thousands of nodes deep."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence

from tc.ir import build
from tc.ir.expr import Expr, Load, Select, Tensor, Var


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


def rewrite_all(
    roots: Iterable[Expr], rule: Callable[[Expr], Expr | None] | None = None, given: Mapping[Expr, Expr] | None = None
) -> list[Expr]:
    """Replaces the nodes in `given`, and rebuilds the rest from the leaves up, offering each rebuilt node to `rule`.

    Replacements are not themselves visited.
    """
    roots = list(roots)
    done = dict(given or {})
    for node in nodes(*roots, stop=given or ()):
        children = tuple(done[child] for child in node.children)
        rebuilt = node if children == node.children else build.remake(node, children)
        # Folding can hand back an operand, which the rule has seen already.
        done[node] = (rule(rebuilt) or rebuilt) if rule and type(rebuilt) is type(node) else rebuilt
    return [done[root] for root in roots]


def rewrite(root: Expr, rule: Callable[[Expr], Expr | None]) -> Expr:
    return rewrite_all([root], rule)[0]


def substitute(root: Expr, given: Mapping[Var, Expr] | Mapping[Expr, Expr]) -> Expr:
    return rewrite_all([root], None, dict(given.items()))[0] if given else root


def variables(*roots: Expr) -> list[Var]:
    return [node for node in nodes(*roots) if isinstance(node, Var)]


def loads(*roots: Expr) -> list[Load]:
    return [node for node in nodes(*roots) if isinstance(node, Load)]


def tensors(*roots: Expr) -> list[Tensor]:
    return list(dict.fromkeys(node.tensor for node in loads(*roots)))


def has_checks(*roots: Expr) -> bool:
    return any(root.checked for root in roots)
