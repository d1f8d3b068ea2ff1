"""A reduction with no `!` used to continue from whatever its output held. Here that buffer becomes a parameter."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass

from tc.api import Spec
from tc.syntax import tree

_HEAD = re.compile(r"(?:#.*|[^(#])*\(")  # up to the bracket that opens the parameters


@dataclass(frozen=True)
class Start:
    """The first statement that writes a result, and the position of the statement that holds it in the body."""

    assignment: tree.Assignment
    position: int


def continued(definition: tree.Def) -> dict[str, Start]:
    """The results whose first write is a reduction with no `!`."""
    first: dict[str, Start] = {}
    for position, statement in enumerate(definition.body):
        for node in tree.walk(statement):
            if isinstance(node, tree.Assignment):
                for target in node.targets:
                    first.setdefault(target.name.id, Start(node, position))
    starts = {result.name: first[result.name] for result in definition.results if result.name in first}
    return {name: s for name, s in starts.items() if s.assignment.op != "=" and not s.assignment.op.endswith("!")}


def source(definition: tree.Def, buffers: Mapping[str, Spec]) -> str:
    """The def with a first parameter for each of these results, from which the result continues.

    A result is combined with its buffer after its first statement, so that ranges are inferred just as they were.
    """
    text, span, starts = definition.span.source.text, definition.span, continued(definition)
    fresh = (f"held{n}" for n in itertools.count() if f"held{n}" not in text)
    declared = {result.name for result in definition.results if result.type}
    gaps = [*(statement.span.start for statement in definition.body), span.end - 1]
    head = _HEAD.match(text, span.start)
    assert head is not None
    insertions = []
    for name, buffer in buffers.items():
        held, statement = next(fresh), starts[name].assignment
        dimensions = ", ".join(next(fresh) for _ in buffer.shape)
        insertions.append((head.end(), f"{buffer.dtype.name}({dimensions}) {held}, "))
        if name in declared:
            insertions.append((gaps[0], f"{name} = {held}; "))
        else:
            insertions.append((gaps[starts[name].position + 1], f" {name} {statement.op} {held}; "))
            insertions.append((text.index(statement.op, statement.targets[-1].span.end) + len(statement.op), "!"))
    pieces, done = [], span.start
    for place, addition in sorted(insertions, key=lambda insertion: insertion[0]):
        pieces += [text[done:place], addition]
        done = place
    return "".join([*pieces, text[done : span.end]])
