"""Cuts a statement's points into blocks, so that memory stays bounded however many there are."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from tc.ir import walk
from tc.ir.expr import Var
from tc.ir.program import Range
from tc.reference.points import MEMBER, Frame, Points, values

BLOCK = 1 << 17  # elements in the largest intermediate array


def grid_axes(ranges: Sequence[Range]) -> list[Var]:
    """The indices that each have an axis of a block, after the first. That one lists the values of all the others."""
    bounding = walk.variables(*(end for r in ranges if not r.constant for end in (r.lo, r.hi)))
    return [r.index for r in ranges if r.constant and r.index not in bounding]


def blocks(ranges: Sequence[Range], frame: Frame, footprints: Sequence[Collection[Var]] = ()) -> Iterator[Points]:
    """Every point once, and no empty block.

    `footprints` are the sets of indices that the caller's arrays span, if none spans them all.
    """
    if any(r.constant and not r.index.extent for r in ranges):
        return
    axes = grid_axes(ranges)
    spans = [[0, *(n for n, a in enumerate(axes, 1) if a in used)] for used in footprints or [axes]]
    members = Points((frame.size,), {MEMBER: np.arange(frame.size)})
    for listed in _listed([r for r in ranges if r.index not in axes], frame, members):
        extents = [*listed.shape, *(a.extent for a in axes)]
        cuts = [[(at, min(at + n, e)) for at in range(0, e, n)] for e, n in zip(extents, _steps(extents, spans))]
        for corner in itertools.product(*cuts):
            rows, *columns = np.ix_(*(np.arange(*ends) for ends in corner))
            indices = {index: at[rows] for index, at in listed.indices.items()} | dict(zip(axes, columns))
            yield Points(tuple(hi - lo for lo, hi in corner), indices)


def _steps(extents: list[int], spans: list[list[int]]) -> list[int]:
    steps = list(extents)
    for span in spans:
        while math.prod(steps[n] for n in span) > BLOCK:
            longest = max(span, key=steps.__getitem__)
            steps[longest] = (steps[longest] + 1) // 2
    return steps


def _listed(ranges: Sequence[Range], frame: Frame, outer: Points) -> Iterator[Points]:
    """Extends a list of points by ranges whose bounds may differ at each."""
    if not ranges:
        yield outer
        return
    first, *rest = ranges
    lo, hi = map(outer.spread, values([first.lo, first.hi], frame, outer))
    longest = (1 << 62) // len(lo)  # more than can ever be run, but wild bounds must reach their bounds check
    lengths = np.where(hi > lo, np.minimum((hi - lo).astype(np.uint64), longest), 0).astype(np.int64)
    ends = np.cumsum(lengths)
    for start in range(0, ends[-1], BLOCK):
        positions = np.arange(start, min(start + BLOCK, ends[-1]))
        owners = np.searchsorted(ends, positions, side="right")
        indices = {index: at[owners] for index, at in outer.indices.items()}
        indices[first.index] = lo[owners] + (positions - (ends - lengths)[owners])
        yield from _listed(rest, frame, Points(positions.shape, indices))
