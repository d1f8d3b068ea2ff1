"""Writing over a tangent that is still 0 is adding to it, and the transpose of that has nothing to clear."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace

from tc.autodiff.versions import history, is_written_later, points
from tc.ir.expr import Tensor
from tc.ir.program import Loop, Node, Update, loops


def add_first_writes(body: Sequence[Node], linear: Container[Tensor]) -> list[Node]:
    """The result is only for transposing: it may add in a type that a scatter cannot."""
    first: set[Node] = set()
    for loop in loops(body):
        for carry in (c for c in loop.carries if c.final in linear and c.initial not in linear):
            versions = history(loop, carry) or []
            made = [(n, version.nest, version.update) for n, version in enumerate(versions) if version.update]
            first.update(
                update
                for n, _, update in made
                if not any(is_written_later(versions, k, n, points(nest, u), u.subscripts) for k, nest, u in made)
            )
    return list(_adding(body, first))


def _adding(body: Iterable[Node], first: Container[Node]) -> Iterator[Node]:
    for node in body:
        if isinstance(node, Loop):
            yield replace(node, body=tuple(_adding(node.body, first)))
        else:
            yield replace(node, op="add") if isinstance(node, Update) and node in first else node
