"""Brings tiles of an operand into shared memory: by `cp.async` if it is a plain read, or else through registers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tc.analysis import bounds
from tc.ir import build, walk
from tc.ir.build import Linear
from tc.ir.dtypes import I8, I64, U8, U32, DType
from tc.ir.expr import Check, Expr, Load, Op, Select, axis
from tc.loops import Address, Array, If, Invoke, Primitive
from tc.options import Gpu
from tc.schedule.builder import element
from tc.schedule.context import Context
from tc.schedule.emitter import Emitter, Point
from tc.schedule.evaluation import Known
from tc.schedule.matrix.problem import Flat, main_access, spacing
from tc.schedule.matrix.tiles import CHUNK_BYTES, SharedTile, TileLayout, pointer
from tc.schedule.memory import Memory, aligned
from tc.schedule.rounding import ceiling

ASYNC_HEADER = "cuda/async_copy.cuh"
_TURNED_DEPTH = 8  # that a warp reads from each line of a tile that it transposes: one sector, and no bank twice

_LONGEST_RUN = 32
_FEWEST_RUNS = 128  # in a tile, so that most threads have one

LayOut = Callable[[DType, bool], TileLayout]  # given whether the operand is contiguous along the depth


@dataclass(frozen=True)
class Staging:
    """Threads take runs of `width` elements, along the depth or along the side."""

    value: Expr
    side: Flat
    depth: Flat
    layout: TileLayout
    along_depth: bool
    width: int = 1
    asynchronous: bool = False
    packed: Load | None = None  # a read of bytes, each perhaps of several elements, that waits in registers as words

    @classmethod
    def of(cls, value: Expr, side: Flat, depth: Flat, lay_out: LayOut, context: Context[Gpu]) -> Staging:
        memory, access = context.memory, main_access(value)
        along_depth = spacing(access, depth.axes[-1], memory) < spacing(access, side.axes[-1], memory)
        narrow = cls(value, side, depth, lay_out(value.dtype, along_depth), along_depth)
        if packed := narrow._packed(access, context):
            return packed
        widest = CHUNK_BYTES // max(value.dtype.bytes, access.dtype.bytes if access else 1)
        wider = (replace(narrow, width=n) for n in (16, 8, 4, 2) if n <= min(widest, context.options.vector or n))
        staging = next((s for s in wider if access and s._is_vector(access, memory)), narrow)
        return replace(staging, asynchronous=context.target.capability >= 80 and staging._is_copy())

    def _packed(self, access: Load | None, context: Context[Gpu]) -> Staging | None:
        """For quantised weights, whose runs are longer than a chunk once they are unpacked."""
        memory, dtype = context.memory, self.value.dtype
        if not access or access.dtype not in (I8, U8) or dtype.bytes == 1 or access not in self.reads or self.turned:
            return None
        if not _is_whole(access, memory) or context.options.vector:
            return None
        for size, shared in itertools.product((16, 8, 4), (1, 2, 4, 8)):
            wide = replace(self, width=size * shared, packed=access)
            if wide.width <= _LONGEST_RUN and wide.runs >= _FEWEST_RUNS and wide._is_vector(access, memory, shared):
                return wide
        return None

    def distinct(self, read: Expr) -> int:
        """How many values it has in a run."""
        return len({walk.substitute(read, point) for point in self._any_run()})

    @property
    def turned(self) -> bool:
        return self.along_depth != self.layout.along_depth

    @property
    def runs(self) -> int:
        return self.layout.length * self.layout.depth // self.width

    @property
    def nbytes(self) -> int:
        return self.layout.size * self.layout.dtype.bytes

    @property
    def reads(self) -> list[Expr]:
        """The parts of `value` that wait for memory. The arithmetic on them is put off until the tile is stored."""

        def waits(node: Expr) -> bool:
            return isinstance(node, Load | Check | Select) and walk.reads_or_checks(node)

        parts = walk.nodes(self.value, children=lambda node: () if waits(node) else node.children)
        return [node for node in parts if waits(node) and (node is self.value or self._varies(node))]

    def _varies(self, node: Expr) -> bool:
        return walk.mentions(node, self.side.axes) and walk.mentions(node, self.depth.axes)

    def registers(self, threads: int) -> int:
        """A guess at what a thread needs for one tile in flight: the values, and addresses that are not in step."""
        rounds = ceiling(self.runs, threads)
        words = (
            0 if self.asynchronous else sum(ceiling(self.distinct(read) * read.dtype.bytes, 4) for read in self.reads)
        )
        is_regular = isinstance(self.value, Load) and self.side.extent % self.layout.length == 0
        return rounds * words + (rounds // 3 if is_regular else rounds + 2)

    def points(self, position: Expr, k: Expr) -> list[Point]:
        """Of the run that starts there."""
        steps = [(0, n) if self.along_depth else (n, 0) for n in range(self.width)]
        return [self.side.point(build.add(position, i)) | self.depth.point(build.add(k, j)) for i, j in steps]

    def _any_run(self) -> list[Point]:
        across, down = (1, self.width) if self.along_depth else (self.width, 1)
        position = build.mul(axis("position", self.side.extent // across), across)
        return self.points(position, build.mul(axis("k", self.depth.extent // down), down))

    def _is_vector(self, access: Load, memory: Memory, shared: int = 1) -> bool:
        """`shared` neighbours in a run read each element."""
        lengths = (self.depth.extent, self.layout.depth) if self.along_depth else (self.side.extent, self.layout.length)
        if math.gcd(*lengths) % self.width:
            return False
        place = memory.place(access.tensor)
        offsets = [place.offset(walk.rewrite_all(access.subscripts, given=point)) for point in self._any_run()]
        adjacent = all(offset - offsets[0] == build.linear(n // shared) for n, offset in enumerate(offsets))
        return adjacent and aligned(place.array, offsets[0], self.width // shared)

    def _is_copy(self) -> bool:
        guard, read = _guarded_read(self.value)
        if read is not main_access(self.value) or self.width * self.value.dtype.bytes < 4:
            return False
        guards = {walk.substitute(guard, point) for point in self._any_run()}
        return self.width == 1 or ((len(guards) == 1 or bounds.is_positional(guard)) and not self.turned)


def _is_whole(access: Load, memory: Memory) -> bool:
    """Whether it may be read beyond a range, by its plain address."""
    is_plain = walk.is_harmless(access) and not walk.loads(*access.subscripts)
    return is_plain and not memory.is_partial(access.tensor) and not memory.place(access.tensor).array.packing


def _guarded_read(value: Expr) -> tuple[Expr, Expr]:
    """`value` as `guard ? read : 0`."""
    guards, read = bounds.guarded(value, build.const(0, value.dtype))
    return build.both(*guards), read


def _in_every_lane(conditions: Sequence[Expr]) -> Expr:
    """Of comparisons that differ only in a constant, the strictest stands for the rest."""
    strictest: dict[object, tuple[int, Expr]] = {}
    for part in (part for condition in conditions for part in build.conjuncts(condition)):
        key: object = part
        margin = 0
        if isinstance(part, Op) and part.name in ("lt", "le") and part.args[0].dtype is I64:
            form = build.linear(part.args[0]) - build.linear(part.args[1])
            key, margin = tuple(form.terms.items()), form.constant + (part.name == "lt")
        if key not in strictest or margin > strictest[key][0]:
            strictest[key] = margin, part
    return build.both(*(part for _, part in strictest.values()))


class Stager:
    """The shared memory of one `Staging`, in a kernel that is being built."""

    def __init__(self, emitter: Emitter, staging: Staging, thread: Expr, threads: int, stages: int) -> None:
        self.emitter, self.staging, self.thread, self.threads = emitter, staging, thread, threads
        access = main_access(staging.value)
        self.name = access.tensor.name if access else "operand"
        layout = staging.layout
        self.array = emitter.shared(f"{self.name}_tile", layout.dtype, stages * layout.size, layout.alignment)

    def tile(self, stage: Expr | int) -> SharedTile:
        return SharedTile(self.array, self.staging.layout, stage)

    def transfer(
        self, batch: Point, first: Expr, first_k: Expr, stage: Expr | int, live: Expr = build.TRUE
    ) -> Transfer:
        """Where `live` is false nothing is read, and the tile gets zeros."""
        return Transfer(self, batch, first, first_k, self.tile(stage), live)


@dataclass(frozen=True)
class _Run:
    """What a thread moves in one round."""

    round: Expr
    position: Expr  # in the tile
    k: Expr
    points: list[Point]
    exists: Expr  # false beyond the depth
    inside: list[Expr]  # for each point; false there and beyond a range, where the tile gets zeros


class Transfer:
    """One tile on its way. `start` issues the reads, and `finish` stores what they brought to registers."""

    def __init__(self, stager: Stager, batch: Point, first: Expr, first_k: Expr, tile: SharedTile, live: Expr) -> None:
        self.live = live
        self.stager, self.batch, self.first, self.first_k, self.tile = stager, batch, first, first_k, tile
        self.emitter, self.staging = stager.emitter, stager.staging
        self.rounds = ceiling(self.staging.runs, stager.threads)
        self.held: dict[Expr, Array] = {
            read: self.emitter.registers(f"{stager.name}_next", read.dtype, self.rounds * self.staging.width)
            for read in (() if self.staging.asynchronous else self.staging.reads)
            if read is not self.staging.packed
        }
        if packed := self.staging.packed:
            self.size = self.staging.distinct(packed)  # of a run, in bytes
            self.words = self.emitter.registers(f"{stager.name}_words", U32, self.rounds * self.size // 4)

    def start(self) -> None:
        with self._each_run() as run:
            if self.staging.asynchronous:
                self._copy(run)
                return
            if self.staging.packed:
                self._read_words(run, self.staging.packed)
            wanted = [(read, n) for read in self.held for n in range(self.staging.width)]
            roots = [build.select(run.inside[n], walk.substitute(read, run.points[n]), 0) for read, n in wanted]
            for (read, n), value in zip(wanted, self.emitter.values(roots)):
                self.emitter.assign(element(self.held[read], self._slot(run, n)), value)

    def finish(self) -> None:
        staging = self.staging
        if staging.asynchronous:
            return
        with self._each_run() as run:
            values, known = [], Known()
            for n, point in enumerate(run.points):
                cells: Point = {read: element(array, self._slot(run, n)) for read, array in self.held.items()}
                if staging.packed:
                    cells[staging.packed] = build.cast(self._byte(run, n), staging.packed.dtype)
                known.update({cell: cell for cell in cells.values()})
                value = walk.substitute(staging.value, {**point, **cells})
                values.append(value if value in known else build.select(run.inside[n], value, 0))
            self.emitter.write(self.tile.array, self._places(run), self.emitter.values(values, known))

    def _places(self, run: _Run) -> list[Linear]:
        """In the tile. Only within a chunk does a swizzle keep neighbours together."""
        staging = self.staging
        chunk, step = CHUNK_BYTES // staging.value.dtype.bytes, staging.layout.pitch if staging.turned else 1

        def start(n: int) -> Linear:
            along, across = (n, 0) if staging.along_depth else (0, n)
            return self.tile.offset(build.add(run.position, across), build.add(run.k, along))

        return [start(n - n % chunk) + build.linear(n % chunk * step) for n in range(staging.width)]

    def _read_words(self, run: _Run, read: Load) -> None:
        place, first = self.emitter.place(read.tensor), build.mul(run.round, self.size // 4)
        source = pointer(
            self.emitter, place.array, place.offset(walk.rewrite_all(read.subscripts, given=run.points[0]))
        )
        with self.emitter.when(run.exists):
            copy = Primitive(f"tc_copy<{self.size}>", "cuda/base.cuh")
            self.emitter.emit(Invoke(copy, (Address(self.words, first, True), source)))

    def _byte(self, run: _Run, n: int) -> Expr:
        """In the low bits, the one that a run's nth element comes from."""
        word, byte = divmod(n * self.size // self.staging.width, 4)
        held = element(self.words, build.add(build.mul(run.round, self.size // 4), word))
        return build.op("shr", held, build.const(8 * byte, U32))

    def _slot(self, run: _Run, n: int) -> Expr:
        return build.add(build.mul(run.round, self.staging.width), n)

    def _copy(self, run: _Run) -> None:
        guard, read = _guarded_read(self.staging.value)
        assert isinstance(read, Load)
        wanted = [build.both(inside, walk.substitute(guard, point)) for inside, point in zip(run.inside, run.points)]
        if len(set(wanted)) == 1:
            self._copy_whole(run, read, wanted[0])
            return
        # A run that the edge of a range cuts goes through registers.
        emitter, is_whole = self.emitter, self.emitter.value(_in_every_lane(wanted))
        with emitter.block() as whole:
            self._copy_whole(run, read, build.TRUE)
        with emitter.block() as cut:
            values = emitter.values(
                [build.select(own, walk.substitute(read, p), 0) for own, p in zip(wanted, run.points)]
            )
            start = self.tile.offset(run.position, run.k)
            emitter.write(self.tile.array, [start + build.linear(n) for n in range(len(values))], values)
        emitter.emit(If(is_whole, tuple(whole), tuple(cut)))

    def _copy_whole(self, run: _Run, read: Load, wanted: Expr) -> None:
        place = self.emitter.place(read.tensor)
        offset = place.offset(walk.rewrite_all(read.subscripts, given=run.points[0]))
        if gathered := [term for term in offset.terms if walk.reads_or_checks(term)]:
            found = self.emitter.values([build.select(wanted, term, 0) for term in gathered])
            (offset,) = self.emitter.evaluate_offsets(
                [offset], {t: t for t in offset.terms} | dict(zip(gathered, found))
            )
        wanted = self.emitter.value(wanted)
        target = pointer(self.emitter, self.tile.array, self.tile.offset(run.position, run.k), True)
        copy = Primitive(f"tc_copy_async<{self.staging.width * read.dtype.bytes}>", ASYNC_HEADER)
        condition = () if wanted is build.TRUE else (wanted,)
        self.emitter.emit(Invoke(copy, (target, pointer(self.emitter, place.array, offset), *condition)))

    @contextmanager
    def _each_run(self) -> Iterator[_Run]:
        staging, emitter = self.staging, self.emitter
        with emitter.loop("round", 0, self.rounds, unroll=0) as round_:
            number = build.add(self.stager.thread, build.mul(round_, self.stager.threads))
            with emitter.when(build.lt(number, staging.runs)):
                position, k = self._start_of(number)
                row, step = build.add(self.first, position), build.add(self.first_k, k)
                if staging.side.extent % staging.layout.length:
                    row = staging.side.clamped(row, 1 if staging.along_depth else staging.width)
                ragged = staging.depth.extent % staging.layout.depth
                inside = build.lt(step, staging.depth.extent) if ragged else build.TRUE
                points = [self.batch | point for point in staging.points(row, step)]
                live = [build.both(inside, walk.substitute(self.live, p)) for p in points]
                yield _Run(round_, position, k, points, inside, live)

    def _start_of(self, number: Expr) -> Sequence[Expr]:
        """The position and depth, in the tile, of a run."""
        staging, layout = self.staging, self.staging.layout
        length, lines = (layout.depth, layout.length) if staging.along_depth else (layout.length, layout.depth)
        per_line = length // staging.width
        together = math.gcd(per_line, max(1, _TURNED_DEPTH // staging.width)) if staging.turned else per_line
        if together == per_line:
            line, run = build.div(number, per_line), build.mod(number, per_line)
        else:
            group, line, lane = build.unflatten(number, [per_line // together, lines, together])
            run = build.add(build.mul(group, together), lane)
        place = build.mul(run, staging.width)
        return (line, place) if staging.along_depth else (place, line)
