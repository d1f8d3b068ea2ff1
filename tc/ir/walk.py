"""Traversals of expression graphs. None recurses: a flat sum can be thousands of nodes deep."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Generic, TypeVar

from tc.ir import build
from tc.ir.expr import Check, Expr, Load, Select, Tensor, Var

Rule = Callable[[Expr], Expr | None]  # what to put in the place of a node, if anything
Given = Mapping[Expr, Expr] | Mapping[Var, Expr]
Kind = TypeVar("Kind", bound=Expr)

_MOST_REMEMBERED = 64  # longer lists would take quadratic memory along a flat sum of loads


def nodes(
    *roots: Expr, stop: Container[Expr] = (), children: Callable[[Expr], Sequence[Expr]] | None = None
) -> Iterator[Expr]:
    """Each node once, operands first and from the left, leaving out those in `stop` and all below them."""
    seen: set[Expr] = set()
    path: list[Expr] = []
    pending = [iter(roots)]
    while pending:
        for node in pending[-1]:
            if node not in seen and node not in stop:
                seen.add(node)
                if below := children(node) if children else node.children:
                    path.append(node)
                    pending.append(iter(below))
                    break
                yield node
        else:
            pending.pop()
            if path:
                yield path.pop()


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
    if rule is None and not any(root.children for root in roots):  # most subscripts are bare indices
        return [done.get(root, root) for root in roots]
    for node in nodes(*roots, stop=given or ()):
        old = node.children
        children = old and tuple([done[child] for child in old])
        rebuilt = node if children == old else build.remake(node, children)
        # Folding can hand back an operand, which the rule has seen already.
        done[node] = (rule(rebuilt) or rebuilt) if rule and type(rebuilt) is type(node) else rebuilt
    return [done[root] for root in roots]


def rewrite(root: Expr, rule: Rule) -> Expr:
    return rewrite_all([root], rule)[0]


def substitute(root: Expr, given: Given) -> Expr:
    return rewrite_all([root], given=given)[0] if given else root


class _Collector(Generic[Kind]):
    """Finds the nodes of one class, in the order of `nodes`. Each node remembers those below it, if they are few.

    A node does not list itself: a cycle would leave its lifetime, and so later serials, to the garbage collector.
    """

    def __init__(self, kind: type[Kind]) -> None:
        self._kind = kind
        self._memo = f"_{kind.__name__}s_below"

    def __contains__(self, node: object) -> bool:
        """Whether the node has been surveyed."""
        return self._memo in node.__dict__

    def __call__(self, *roots: Expr) -> list[Kind]:
        memo = self._memo
        if unknown := [root for root in roots if memo not in root.__dict__]:
            for node in nodes(*unknown, stop=self):
                below = self._joined(node.children)
                node.__dict__[memo] = None if below is None or len(below) > _MOST_REMEMBERED else below
        found = self._joined(roots)
        if found is None:
            outline = nodes(*roots, children=lambda e: e.children if e.__dict__[memo] is None else e.__dict__[memo])
            return [node for node in outline if isinstance(node, self._kind)]
        return list(found)

    def _joined(self, parts: Sequence[Expr]) -> tuple[Kind, ...] | None:
        """Those in any of the surveyed `parts`, if each has its list."""
        lists = []
        for part in parts:
            below = part.__dict__[self._memo]
            if below is None:
                return None
            if own := (*below, part) if isinstance(part, self._kind) else below:
                lists.append(own)
        return lists[0] if len(lists) == 1 else tuple(dict.fromkeys(itertools.chain.from_iterable(lists)))


variables = _Collector(Var)
loads = _Collector(Load)


def tensors(*roots: Expr) -> list[Tensor]:
    return list(dict.fromkeys(node.tensor for node in loads(*roots)))


def has_checks(*roots: Expr) -> bool:
    return any(root.checked for root in roots)


def unchecked(node: Expr) -> Expr | None:
    """A rule that leaves a check's test, without its error."""
    return build.both(*build.within(node.value, 0, node.extent)) if isinstance(node, Check) else None


def mentions(e: Expr, indices: Iterable[Var]) -> bool:
    return not set(indices).isdisjoint(variables(e))


def reads_or_checks(e: Expr) -> bool:
    return e.checked or bool(loads(e))


def stays_in_bounds(*roots: Expr) -> bool:
    """Whether their loads may be made outside their guards."""
    return all(build.in_bounds(load.subscripts, load.tensor.shape) for load in loads(*roots))


def is_harmless(*roots: Expr) -> bool:
    """Whether they may be evaluated anywhere: they stay in bounds, and report no error."""
    return not has_checks(*roots) and stays_in_bounds(*roots)


def loading(renamed: Mapping[Tensor, Tensor]) -> Rule:
    """A rule that reads other tensors in the place of some."""
    return lambda e: Load(renamed[e.tensor], e.subscripts) if isinstance(e, Load) and e.tensor in renamed else None
