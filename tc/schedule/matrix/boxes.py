"""Brings tiles of an operand into shared memory by TMA, if a tensor map can describe it."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from tc.ir import build, walk
from tc.ir.expr import Expr, Load, Var, axis
from tc.loops import Address, Descriptor
from tc.schedule.emitter import Emitter, Point
from tc.schedule.matrix.problem import Flat
from tc.schedule.matrix.staging import Staging
from tc.schedule.matrix.tiles import CHUNK_BYTES, SharedTile
from tc.schedule.matrix.warpgroup_tiles import PANEL, SWIZZLE_BYTES, PanelLayout, invoke
from tc.schedule.memory import Memory, aligned

_MOST_AXES = 5
_LONGEST_AXIS = (1 << 31) - 256  # coordinates have 32 bits, and a box may start past the end


@dataclass(frozen=True)
class _Axis:
    """Of a tensor map."""

    stride: int  # in elements
    extent: int
    coordinate: Expr
    box: int = 1


@dataclass(frozen=True)
class Boxes:
    """A tile as boxes of `lines` lines by `PANEL` elements. What lies beyond the side or the depth comes as zeros."""

    layout: PanelLayout
    descriptor: Descriptor
    lines: int
    position: Var
    k: Var
    coordinates: tuple[Expr, ...]  # of the box at `position` and `k`; they may also mention the batch

    @classmethod
    def of(cls, staging: Staging, memory: Memory) -> Boxes | None:
        read, layout = staging.value, staging.layout
        assert isinstance(layout, PanelLayout)
        if not isinstance(read, Load) or walk.loads(*read.subscripts) or walk.has_checks(read):
            return None
        place = memory.place(read.tensor)
        if place.array.packing:  # a tensor map has constant lengths
            return None
        offset = place.offset(read.subscripts)
        strides = dict(offset.terms)
        position = axis("position", staging.side.tiles(layout.length) * layout.length)
        k = axis("k", staging.depth.tiles(layout.depth) * layout.depth)
        side, depth = _take_axes(staging.side, position, strides), _take_axes(staging.depth, k, strides)
        if any(
            walk.mentions(term, (*staging.side.axes, *staging.depth.axes)) or term.bounds[0] < 0 for term in strides
        ):
            return None
        along, across = (depth, side) if layout.along_depth else (side, depth)
        if any(len(axes) > 1 and axes[0].extent % PANEL for axes in (along, across)):
            return None  # a box would wrap round into the next outer point
        lines = layout.lines if len(across) == 1 or across[0].extent % layout.lines == 0 else PANEL
        boxed = [_Axis(a.stride, a.extent, a.coordinate, box) for a, box in ((along[0], PANEL), (across[0], lines))]
        batch = [_Axis(stride, term.bounds[1] + 1, term) for term, stride in strides.items()]
        axes = [boxed[0], *sorted([boxed[1], *along[1:], *across[1:], *batch], key=lambda a: a.stride)]

        item = read.dtype.bytes
        starts = [build.linear(offset.constant), *(build.linear(offset.constant + a.stride) for a in axes[1:])]
        if not _encodable(axes) or not all(aligned(place.array, start, CHUNK_BYTES // item) for start in starts):
            return None
        extents, box = tuple(a.extent for a in axes), tuple(a.box for a in axes)
        steps = tuple(a.stride * item for a in axes[1:])
        descriptor = Descriptor(place.array, offset.constant, extents, steps, box, SWIZZLE_BYTES, False)
        return cls(layout, descriptor, lines, position, k, tuple(a.coordinate for a in axes))

    def load(self, emitter: Emitter, tile: SharedTile, batch: Point, first: tuple[Expr, Expr], barrier: Expr) -> None:
        """In one thread. `first` is the tile's position and depth, and `barrier` counts its bytes as they land."""
        layout = self.layout
        length, depth = (self.lines, PANEL) if layout.along_depth else (PANEL, self.lines)
        for position, k in itertools.product(range(0, layout.length, length), range(0, layout.depth, depth)):
            point = {**batch, self.position: build.add(first[0], position), self.k: build.add(first[1], k)}
            coordinates = emitter.values(walk.rewrite_all(self.coordinates, given=point))
            target = Address(tile.array, tile.offset(position, k).expr(), True)
            invoke(emitter, "tma_load", target, self.descriptor, barrier, *coordinates)


def _take_axes(flat: Flat, position: Var, strides: dict[Expr, int]) -> list[_Axis]:
    """Removes the axes from `strides`, and gives them innermost first, joined where memory has them as one."""
    steps: list[int] = []
    extents: list[int] = []
    for var in reversed(flat.axes):
        stride = strides.pop(var, 0)
        if steps and stride == steps[-1] * extents[-1]:
            extents[-1] *= var.extent
        else:
            steps.append(stride)
            extents.append(var.extent)
    return list(map(_Axis, steps, extents, build.unflatten(position, extents[::-1])[::-1]))


def _encodable(axes: list[_Axis]) -> bool:
    """The driver documents only maps in which each axis steps over the whole of the one before."""
    nested = all(outer.stride >= inner.stride * inner.extent for inner, outer in itertools.pairwise(axes))
    return axes[0].stride == 1 and nested and len(axes) <= _MOST_AXES and all(a.extent <= _LONGEST_AXIS for a in axes)
