"""Lowers a scheduled nest. A device says only how it shares out parallel points, and where it keeps a footprint."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from tc.analysis.costs import likely_length
from tc.ir import build, walk
from tc.ir.dtypes import I64
from tc.ir.expr import Expr, Load, Tensor, Var, axis
from tc.ir.kernel import Output
from tc.ir.program import Loop, Range, Reduce, Update, dense_strides, origins, statements, volume
from tc.loops import Element, Let
from tc.poly.region import Action, actions_of, touched
from tc.poly.tree import Band, Launch, Line, Local, Run, Tree, When, nodes
from tc.schedule import serial
from tc.schedule.builder import element
from tc.schedule.emitter import Emitter, Point
from tc.schedule.memory import Placement

UNKNOWN_WIDTH = 256  # assumed of a line whose length comes at launch


def volume_of(lines: Iterable[Line]) -> int:
    return math.prod(UNKNOWN_WIDTH if line.width is None else line.width for line in lines)


def terms(over: Range) -> int:
    """A likely length. That of a range between two indices can be 0 in the middle of theirs, and long elsewhere."""
    most = volume([over])
    return max(likely_length(over), most // 4 if most < 1 << 20 and not walk.loads(over.lo, over.hi) else 0)


def runs(body: Iterable[Tree]) -> list[Run]:
    return [node for node in nodes(body) if isinstance(node, Run)]


def parallel_bands(body: Iterable[Tree]) -> list[Band]:
    """The bands of points that compute something."""
    return [node for node in nodes(body) if isinstance(node, Band) and node.role == "points" and not node.is_copy]


def lane_accesses(body: Iterable[Tree], tensor: Tensor) -> Iterator[tuple[Load, Var]]:
    """The accesses to a tensor in terms of the lines' indices, each with the index of its lanes."""
    for band in (band for band in parallel_bands(body) if band.lines):
        for run in runs(band.body):
            for access in (access for access in touched(run.actions) if access.tensor is tensor):
                yield Load(tensor, tuple(walk.rewrite_all(access.subscripts, given=run.point))), band.lines[-1].index


def tile_counts(body: Sequence[Tree], most: int) -> list[int]:
    """Blocks along each line of tiles. A line with more tiles than that is dealt out among them."""
    (tiles,) = (node for node in nodes(body) if isinstance(node, Band) and node.role == "tiles")
    counts = []
    for line in tiles.lines:
        counts.append(max(1, min(volume_of([line]), most)))
        most //= counts[-1]
    return counts


class Lowering(ABC):
    def __init__(self, emitter: Emitter, launch: Launch, counts: Sequence[int]) -> None:
        self.emitter, self.counts, self.waves = emitter, counts, launch.waves
        self.block = axis("block", math.prod(counts))
        # Others may be writing these, so no read of them is made outside its guard.
        emitter.local.update({tensor: emitter.memory.place(tensor) for tensor in launch.written})
        # These lie outside any loop over lanes, so that all the lanes share them.
        ending = [node for node in nodes(launch.body) if isinstance(node, Band) and node.flag]
        self.cells = {id(band): emitter.mutable("goes_on", build.TRUE) for band in ending}
        self.listening: list[tuple[Tensor, Element]] = []  # of the bands around

    @abstractmethod
    def points(self, band: Band, at: Point) -> None:
        """Runs the band's points in parallel."""

    @abstractmethod
    def footprint(self, tensor: Tensor, users: Sequence[Tree]) -> Placement:
        """Memory that belongs to a tile."""

    def anywhere(self, going: Element) -> None:
        """Sets it for all that run the tile's points, if it is set for one."""
        return

    def sequence(self, body: Sequence[Tree], at: Point) -> None:
        for node in body:
            self.node(node, at)

    def node(self, node: Tree, at: Point) -> None:
        emitter = self.emitter
        match node:
            case When(condition, body):
                with emitter.when(walk.substitute(condition, at)):
                    self.sequence(body, at)
            case Local(owner, tensors, body):
                for tensor in tensors:
                    emitter.local[tensor] = self.footprint(tensor, body) if owner == "tiles" else self.registers(tensor)
                self.sequence(body, at)
            case Run():
                with emitter.when(walk.substitute(node.guard, at)):
                    point = self.begin(node, at)
                    self.actions(node.actions, point)
                    self.signal(node, point)
            case Band("wavefront", (line,), body):
                assert self.waves
                wave = build.add(self.waves.first, build.div(self.waves.ticks.index, self.waves.period))
                due = self.waves.ticks.every(self.waves.period)
                with emitter.when(build.both(due, line.guard, *build.within(wave, line.lo, line.hi))):
                    self.sequence(body, {line.index: self._named(line.index, wave)})
            case Band("tiles", lines, body):
                with self.dealt(lines, self.block, self.counts, at) as inside:
                    self.sequence(body, inside)
            case Band("points"):
                self.points(node, at)
            case Band(_, _, _, Tensor() as flag):
                self.until_false(node, flag, at)
            case Band(_, lines, body):
                with self.in_order(lines, at, self.unrolling(node)) as inside:
                    self.sequence(body, inside)

    def until_false(self, band: Band, flag: Tensor, at: Point) -> None:
        emitter, (line,), going = self.emitter, band.lines, self.cells[id(band)]
        guard, lo, hi = self.ends(line, at)
        with emitter.when(guard), emitter.loop(line.index.name, lo, hi, going=going) as index:
            emitter.assign(going, build.FALSE)
            self.listening.append((flag, going))
            self.sequence(band.body, {**at, line.index: self._named(line.index, index)})
            self.listening.pop()
            if band.role == "steps":
                self.anywhere(going)

    def signal(self, run: Run, point: Point) -> None:
        """Tells the loops around whether the point, which has just run, goes on."""
        for flag, value in run.flags:
            for going in (going for wanted, going in self.listening if wanted is flag):
                with self.emitter.when(walk.substitute(value, point)):
                    self.emitter.assign(going, build.TRUE)

    def unrolling(self, band: Band) -> int | None:
        """Unrolled, the loads of later steps go out while a light recurrence waits for this one."""
        light = all(isinstance(node, Run) and all(isinstance(a, Update) for a in node.actions) for node in band.body)
        return 8 if light else None

    # Lines

    def ends(self, line: Line, at: Point) -> list[Expr]:
        """Its guard, and its bounds."""
        return walk.rewrite_all([line.guard, line.lo, line.hi], given=at)

    @contextmanager
    def in_order(self, lines: Sequence[Line], at: Point, unroll: int | None = None) -> Iterator[Point]:
        with self.dealt(lines, build.const(0), [1] * len(lines), at, unroll) as inside:
            yield inside

    @contextmanager
    def dealt(
        self, lines: Sequence[Line], position: Expr, counts: Sequence[int], at: Point, unroll: int | None = None
    ) -> Iterator[Point]:
        """The points of the one at `position`, when `counts` of them take turns along each line."""
        emitter, inside = self.emitter, dict(at)
        with ExitStack() as scopes:
            for line, own, count in zip(lines, build.unflatten(position, counts), counts):
                guard, lo, hi = self.ends(line, inside)
                scopes.enter_context(emitter.when(guard))
                first = build.add(lo, own)
                if line.width is not None and line.width <= count:
                    scopes.enter_context(emitter.when(build.lt(first, hi)))
                else:
                    loop = emitter.loop(line.index.name, first, hi, count, unroll if line is lines[-1] else None)
                    first = scopes.enter_context(loop)
                inside[line.index] = self._named(line.index, first)
            yield inside

    def _named(self, index: Var, value: Expr) -> Expr:
        """The value with what is known of the index, which keeps arithmetic on it narrow."""
        least, most = max(index.bounds[0], value.bounds[0]), min(index.bounds[1], value.bounds[1])
        if (least, most) == value.bounds and not value.children:
            return value
        named = Var(index.name, I64, (least, most + 1))
        self.emitter.emit(Let(named, value))
        return named

    # One point

    def registers(self, tensor: Tensor) -> Placement:
        strides = tuple(stride * (n > 1) for stride, n in zip(dense_strides(tensor.shape), tensor.shape))
        return Placement(self.emitter.registers(tensor.name, tensor.dtype, tensor.size), strides)

    def begin(self, run: Run, at: Point) -> Point:
        """Makes the point's own scalars, and returns its indices."""
        self.emitter.local.update({tensor: self.registers(tensor) for tensor in run.private})
        if not run.is_copy:
            self.emitter.comment(origins(statements(run.actions)))
        return at | dict(zip(run.point, walk.rewrite_all(run.point.values(), given=at)))

    def actions(self, actions: Iterable[Action], point: Point) -> None:
        emitter = self.emitter
        for action in actions:
            if isinstance(action, Loop):
                lo, hi = walk.rewrite_all([action.range.lo, action.range.hi], given=point)
                with emitter.loop(action.range.index.name, lo, hi) as index:
                    self.actions(actions_of(action), {**point, action.range.index: index})
            elif isinstance(action, Reduce):
                with emitter.when(walk.substitute(action.needed, point)):
                    self.reduce(action, point)
            else:
                output = Output(action, action.ranges, action.subscripts, action.value, action.predicate)
                serial.store_all(emitter, output, point)

    def reduce(self, reduction: Reduce, point: Point) -> None:
        self.set(reduction.target, serial.reduce(self.emitter, reduction, point))

    def set(self, scalar: Tensor, value: Expr) -> None:
        self.emitter.assign(element(self.emitter.place(scalar).array), value)
