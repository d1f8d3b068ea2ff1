"""The index that counts the places of `argsort=!`: which one it is, and its range."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tc.diagnostics import Span
from tc.ir import build
from tc.sema.context import Frame
from tc.sema.nodes import Index
from tc.sema.ranges import Clause
from tc.sema.wording import quoted, shown
from tc.syntax import tree

Ranges = Mapping[str, tuple[int, int]]


@dataclass(frozen=True)
class Place:
    name: str
    span: Span
    sorted: str  # the reduction index

    def default_range(self, frame: Frame, found: Ranges, clauses: Mapping[str, Clause]) -> Ranges:
        """As many values as the sorted index has, unless a clause or the target's shape has settled it."""
        if self.name in found or self.name in clauses:
            return {}
        lo, hi = found[self.sorted] if self.sorted in found else self._ends(frame, clauses[self.sorted])
        return {self.name: (0, max(0, hi - lo))}

    def _ends(self, frame: Frame, clause: Clause) -> tuple[int, int]:
        if (length := build.known(build.sub(clause.hi.index, clause.lo.index))) is not None:
            return 0, length
        if not clause.uses.is_size or clause.uses.loops:
            problem = f"`{self.name}` would have as many values as `{shown(self.sorted)}`, and that number varies"
            raise frame.error(self.span, f"{problem}; say how many places to keep with `where {self.name} in 0:K`")
        purpose = f"the number of places `{self.name}`"
        return frame.constant(clause.lo, clause.spans[0], purpose), frame.constant(clause.hi, clause.spans[1], purpose)


def find(
    frame: Frame,
    target: tree.Target,
    items: Sequence[tree.Node],
    right: Collection[str],
    reduced: str,
    clauses: Mapping[str, Clause],
) -> Place:
    """The last index among the target's `items`. `right` has the indices that the keys mention."""
    rule = "`argsort=!` counts places with the last index on the left"
    indices = [node for item in items for node in tree.walk(item) if isinstance(node, Index)]
    if not indices:
        example = f"{target.name.id}(r) argsort=! ..."
        raise frame.error(target.span, f"{rule}, and {quoted(target.span)} has none; add one, as in `{example}`")
    name, span = indices[-1].name, indices[-1].span
    if name in right or name.startswith("..."):
        problem = "the right-hand side mentions it" if name in right else "that stands for any number of axes"
        raise frame.error(span, f"{rule}, here `{shown(name)}`, but {problem}; put a new index last")
    for other, clause in clauses.items():
        if other != name and name in clause.uses.indices:
            end = clause.spans[name not in clause.lo.uses.indices]
            raise frame.error(end, f"{rule}, here `{name}`, so the range of `{shown(other)}` cannot depend on it")
    if name in clauses and (first := clauses[name].lo.constant) is not None and first < 0:
        raise frame.misfit(clauses[name].spans[0], f"places count from 0, and `{name}` would start at {first}")
    return Place(name, span, reduced)
