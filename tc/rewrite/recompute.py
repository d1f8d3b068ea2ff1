"""Gives the last readers of large temporaries their own copies, so that they can be cut along another axis.

S = X W                             S = X W
t(m) +=! exp(S(m,n))        =>      t(m) +=! exp(S(m,n))
u(n) +=! S(m,n) / t(m)              S' = X W    u(n) +=! S'(m,n) / t(m)
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from tc.ir import walk
from tc.ir.expr import COMPARISONS, Op, Tensor
from tc.ir.program import Reduce, Statement, Step, Update, reads


def recomputed(
    body: Sequence[Step], members: Sequence[Statement], large: Collection[Tensor]
) -> tuple[list[Step], dict[Tensor, Tensor]] | None:
    """The new body, and the copy of each tensor. A stage ends where a small result has to be complete."""
    stage: dict[Tensor, int] = {}
    for s in members:
        stage[s.target] = max((stage[t] + (t not in large) for t in reads(s) if t in stage), default=0)
    last = max(stage[s.target] for s in members if s.target in large or any(t in large for t in reads(s)))
    readers = [s for s in members if stage[s.target] == last]
    makers: list[Statement] = []
    wanted = {t for s in readers for t in reads(s)}
    for s in reversed(members):
        if s.target in wanted and s.target in large and stage[s.target] < last:
            makers.insert(0, s)
            wanted.update(reads(s))
    copies = {s.target: replace(s.target) for s in makers}
    if not makers or any(isinstance(s, Update) and s.base in copies for s in readers):
        return None
    if any(isinstance(s, Update) for s in makers) or _tells_apart(makers, readers, set(stage).difference(large)):
        return None
    again = {s: replace(s.rewritten(walk.loading(copies)), target=copies[s.target]) for s in makers}
    changed: dict[Step, list[Step]] = {s: [s, copy] for s, copy in again.items()}
    changed.update({s: [s.rewritten(walk.loading(copies))] for s in readers})
    new = [made for step in body for made in changed.get(step, [step])]
    for s in reversed(makers):
        new = new if any(s.target in reads(step) for step in new) else [step for step in new if step is not s]
    return new, copies


def _tells_apart(makers: Sequence[Statement], readers: Sequence[Statement], results: set[Tensor]) -> bool:
    """A sum that is formed again may differ in its last bits, so it must not be compared, as with its maximum."""
    if not any(isinstance(s, Reduce) and s.target.dtype.is_float for s in makers):
        return False
    fresh = {s.target for s in (*makers, *readers)}
    tests = [e for s in (*makers, *readers) for e in walk.nodes(*s.expressions) if isinstance(e, Op)]
    compared = [set(walk.tensors(e)) for e in tests if e.name in COMPARISONS]
    return any(not fresh.isdisjoint(own) and len(own & (results | fresh)) > 1 for own in compared)
