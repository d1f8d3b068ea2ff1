"""Phrases that many messages share."""

import difflib
from collections.abc import Iterable, Sequence

from tc.diagnostics import Span
from tc.sema.nodes import Access
from tc.syntax import tree

_LONGEST_QUOTE = 60
_INDICES = "ijklmnpqrstuvwxy"


def one_slip(a: str, b: str) -> bool:
    """Whether one edit, or one swap of neighbours, turns `a` into `b`."""
    at = next((n for n, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))
    a, b = a[at:], b[at:]
    return a != b and (a[1:] in (b, b[1:]) or a == b[1:] or (a[:2] == b[1::-1] and a[2:] == b[2:]))


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of a message that offers the nearest of the known names, if one is near."""
    names = [other for other in known if other != name]
    near = [other for other in names if other.lower() == name.lower()]
    near = near or [other for other in names if len(name) > 1 and len(other) > 1 and one_slip(name, other)]
    best = difflib.get_close_matches(name[:100], near or names, 1, 0.0 if near else 0.7)
    return f"; did you mean `{best[0]}`?" if best else ""


def count(n: int, noun: str) -> str:
    plural = noun.replace("axis", "axe") + "s"
    return f"{n} {noun if n == 1 else plural}"


def listed(names: Iterable[object]) -> str:
    return ", ".join(map(str, names))


def quoted(span: Span) -> str:
    text = " ".join(span.text.split())
    return f"`{text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + '...'}`"


def subscripted(name: str, rank: int) -> str:
    """`X(i, j)`"""
    return f"{name}({listed(_INDICES[:rank])})"


def with_indices(node: tree.Node, rank: int) -> str:
    """An element of a value that has axes: `X(0, i)` for `X(0, *)`, and `f(X)(i)` for `f(X)`."""
    items = node.items if isinstance(node, Access) else ()
    if sum(isinstance(item, tree.Star) for item in items) != rank or not isinstance(node, Access):
        return subscripted(quoted(node.span).strip("`"), rank)
    free = iter(index for index in _INDICES if all(item.span.text != index for item in items))
    return (
        f"{node.name}({listed(next(free, 'z') if isinstance(item, tree.Star) else item.span.text for item in items)})"
    )


def typed(dtype: object, shape: Sequence[int]) -> str:
    """`float(3, 4)`"""
    return f"{dtype}({listed(shape)})" if shape else str(dtype)


def shown(label: str) -> str:
    """An index or a label as its author wrote it: each axis of `...` has a name of its own."""
    return "..." if label.startswith("...") else label
