"""Infers the ranges of a statement's indices, in rounds, from the subscripts that mention them."""

from __future__ import annotations

import bisect
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

from tc.diagnostics import Origin, Span
from tc.ir import build
from tc.ir.expr import Const, Expr, Op, Var
from tc.sema.context import Frame, NeedsConstant
from tc.sema.values import Scalar, Uses, union
from tc.sema.wording import quoted

_FAR = 1 << 61


@dataclass(frozen=True)
class Subscript:
    """A subscript that may propose a range. It is in bounds if `lo <= value < hi`."""

    value: Scalar
    lo: int
    hi: int
    tensor: str
    span: Span
    bare: bool
    guarded: frozenset[str]  # the indices that the conditions around it test


@dataclass(frozen=True)
class Clause:
    """The evaluated ends of a clause `where name in lo:hi`."""

    lo: Scalar
    hi: Scalar
    spans: tuple[Span, Span]

    @property
    def uses(self) -> Uses:
        return self.lo.uses | self.hi.uses


@dataclass(frozen=True)
class _Proposal:
    lo: int
    hi: int
    source: Subscript


def _slope(e: Expr, index: Var) -> Fraction:
    slope = Fraction()
    for term, factor in build.linear(e).terms.items():
        match term:
            case Op("div", (inner, Const(divisor))) if divisor:
                slope += factor * _slope(inner, index) / int(divisor)
            case _:
                slope += factor * (term is index)
    return slope


class Inference:
    def __init__(
        self,
        frame: Frame,
        indices: Mapping[str, tuple[Var, Span]],
        subscripts: Sequence[Subscript],
        clauses: Mapping[str, Clause],
        left: Collection[str],
    ) -> None:
        self.frame = frame
        self.indices = indices
        self.subscripts = [s for s in subscripts if s.value.uses.indices]
        self.clauses = clauses
        self.left = left
        self.found: dict[str, tuple[int, int]] = {}
        self.ends: dict[Expr, tuple[Expr, Expr]] = {  # the first and last values of each resolved index
            indices[name][0]: (clause.lo.index, build.sub(clause.hi.index, 1)) for name, clause in clauses.items()
        }

    def run(self, required: Collection[str]) -> dict[str, tuple[int, int]]:
        """The range of each index that has no `in` clause; those that are not required may be left out."""
        while self.unresolved():
            candidates = self.candidates()
            plain = [(name, s) for name, s in candidates if name not in s.guarded and not s.value.uses.shifted]
            guarded = [(name, s) for name, s in candidates if name in s.guarded and s.bare and self.all_bare(name)]
            shifted = [(name, s) for name, s in candidates if name not in s.guarded and s.value.uses.shifted]
            if not (self.round(plain) or self.round(guarded) or self.round(shifted)):
                break
        for name in self.unresolved():
            if name in required:
                raise self.complaint(name)
        return self.found

    def unresolved(self) -> list[str]:
        return [name for name in self.indices if name not in self.found and name not in self.clauses]

    def dependencies(self, subscript: Subscript) -> Uses:
        uses, seen = subscript.value.uses, set[str]()
        while names := uses.indices & self.clauses.keys() - seen:
            uses |= union(self.clauses[name].uses for name in names)
            seen |= names
        return uses

    def candidates(self) -> list[tuple[str, Subscript]]:
        """The affine subscripts with exactly one unresolved index, and that index."""
        unresolved = set(self.unresolved())
        found = []
        for subscript in self.subscripts:
            own, uses = subscript.value.uses.indices & unresolved, self.dependencies(subscript)
            waiting = any(self.clauses[n].uses.indices & unresolved for n in uses.indices & self.clauses.keys())
            if len(own) == 1 and uses.is_affine and not uses.loops and not waiting:
                found.append((min(own), subscript))
        return found

    def all_bare(self, name: str) -> bool:
        return all(s.bare for s in self.subscripts if name in s.guarded and s.value.uses.indices == {name})

    def round(self, candidates: Sequence[tuple[str, Subscript]]) -> bool:
        proposals: dict[str, list[_Proposal]] = {}
        for name, subscript in candidates:
            if launch := self.dependencies(subscript).launch:
                origin = Origin(subscript.span, self.frame.calls)
                raise NeedsConstant(launch, origin, f"the inferred range of `{name}`")
            if proposal := self.propose(self.indices[name][0], subscript):
                proposals.setdefault(name, []).append(proposal)
        for name, offers in proposals.items():
            lo, hi = self.found[name] = self.intersect(name, offers)
            self.ends[self.indices[name][0]] = build.const(lo), build.const(hi - 1)
        return bool(proposals)

    def extreme(self, e: Expr, greatest: bool, index: Var, at: int) -> int:
        """The least or greatest value of `e` over the resolved indices' ranges, when `index` is `at`."""
        form = build.linear(e)
        # An index whose ends use other indices goes first, so that `j - i` over `j in i:i + 3` is exact.
        for term, factor in form.terms.items():
            if term in self.ends and not isinstance(end := self.ends[term][greatest == (factor > 0)], Const):
                form += (build.linear(end) - build.linear(term)) * factor
        total = form.constant
        for term, factor in form.terms.items():
            high = greatest == (factor > 0)
            match term:
                case Var():
                    value = at if term is index else self.extreme(self.ends[term][high], high, index, at)
                case Op("div", (inner, Const(divisor))) if divisor:
                    value = self.extreme(inner, high == (divisor > 0), index, at) // int(divisor)
                case _:
                    value = term.bounds[high]
            total += factor * value
        return total

    def propose(self, index: Var, subscript: Subscript) -> _Proposal | None:
        e, lo, hi = subscript.value.index, subscript.lo, subscript.hi
        if e is index:
            return _Proposal(lo, hi, subscript)
        slope = _slope(e, index)
        if not slope:
            return None
        sign = 1 if slope > 0 else -1

        def first(greatest: bool, limit: int) -> int:
            """The least `sign * index` at which that extreme of the subscript reaches `limit`."""
            if all(isinstance(term, Var) for term in build.linear(e).terms):
                return -((self.extreme(e, greatest, index, 0) - limit) // int(abs(slope)))
            steps = range(-_FAR, _FAR)
            return bisect.bisect_left(steps, limit, key=lambda n: self.extreme(e, greatest, index, sign * n)) - _FAR

        start, end = first(False, lo), first(True, hi)
        return _Proposal(start, end, subscript) if sign > 0 else _Proposal(1 - end, 1 - start, subscript)

    def intersect(self, name: str, offers: Sequence[_Proposal]) -> tuple[int, int]:
        first, last = max(offers, key=lambda p: p.lo), min(offers, key=lambda p: p.hi)
        lo, hi = first.lo, last.hi
        bare = [offer for offer in offers if offer.source.bare]
        if lo < 0 and not bare:
            if name not in self.left:
                problem = f"this subscript alone would start the reduction index `{name}` at {lo}, which is ambiguous"
                raise self.frame.misfit(
                    first.source.span, f"{problem}; say which: `where {name} in 0:{hi}` or `{lo}:{hi}`"
                )
            lo = 0
        if hi < lo:
            source = last.source
            needs = f"the subscript {quoted(source.span)} must lie in {source.lo}:{source.hi} for `{source.tensor}`"
            others = sorted(source.value.uses.indices & self.found.keys())
            needs += "".join(f", with `{other}` in {self.found[other][0]}:{self.found[other][1]}" for other in others)
            raise self.frame.misfit(source.span, f"the range of `{name}`, {lo}:{hi}, ends before it starts: {needs}")
        shortest: dict[int, _Proposal] = {}
        # Offsets are one longer than what they delimit, and `start(r + 1)` says so.
        meant = {(offer.source.tensor, offer.hi) for offer in offers if not offer.source.bare}
        for offer in sorted(bare, key=lambda p: p.hi):
            other = shortest.setdefault(offer.lo, offer)
            if other.hi != offer.hi and (offer.source.tensor, other.hi) not in meant:
                lengths = [(p.source.tensor, p.hi - p.lo) for p in (other, offer)]
                warn_of_lengths(self.frame, offer.source.span, name, lengths, lo, hi)
                break
        return lo, hi

    def complaint(self, name: str) -> Exception:
        mentions = [s for s in self.subscripts if name in s.value.uses.indices]
        loops = sorted({loop for s in mentions for loop in self.dependencies(s).loops})
        if not mentions:
            reason = "it subscripts no tensor that exists"
        elif loops:
            reason = f"it would depend on the loop variable `{loops[0]}`"
        elif any(name in s.guarded for s in mentions):
            reason = "a guard tests it, and a guarded subscript does not narrow a range"
        elif any(len(s.value.uses.indices.intersection(self.unresolved())) > 1 for s in mentions):
            reason = "it shares its subscripts with other indices that have no range"
        else:
            reason = "none of its subscripts is affine in it"
        near = self.frame.suggest(name)
        message = f"cannot infer the range of the index `{name}`: {reason}; add `where {name} in lo:hi`{near}"
        # With other lengths, a factor that is 0 here might not be.
        index, span = self.indices[name]
        vanishes = any(other == name and not _slope(s.value.index, index) for other, s in self.candidates())
        return self.frame.misfit(span, message) if vanishes else self.frame.error(span, message)


def warn_of_lengths(frame: Frame, span: Span, index: str, axes: Sequence[tuple[str, int]], lo: int, hi: int) -> None:
    if not frame.session.probing:
        lengths = " and ".join(f"{length} in `{tensor}`" for tensor, length in axes)
        problem = f"`{index}` runs over axes of unequal lengths, {lengths}, and stops at the shorter"
        frame.warn(span, "lengths", f"{problem}; if that is meant, add `where {index} in {lo}:{hi}`")
