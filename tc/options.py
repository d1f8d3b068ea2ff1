"""Settings that a user or the tuner gives the compiler, and the machine that it compiles for."""

from __future__ import annotations

import re
from dataclasses import dataclass, fields, replace
from typing import Any

from tc.diagnostics import ArgumentError

MAPPINGS = ("rows", "columns", "contraction", "transposed")  # the last is a contraction with its sides exchanged
PER_KERNEL = ("wgmma", "tile", "threads", "unroll", "stages", "split", "mapping", "pack")


@dataclass(frozen=True, repr=False)
class Options:
    """`None` leaves a choice to the compiler. A setting applies to the kernels that it makes sense for."""

    tf32: bool = False  # float contractions may round their operands to 10 bits, to use the tensor cores
    fast_math: bool = False  # approximate division and transcendental functions
    wgmma: bool = False  # the Hopper matrix path
    fuse: bool = True
    tile: tuple[int, int, int] | None = None  # rows, columns and depth of a contraction's tile
    threads: int | None = None  # in a block on the GPU
    vector: int | None = None  # the most elements in one access
    unroll: int | None = None  # accesses that a thread keeps in flight
    stages: int | None = None  # tiles that a contraction keeps in flight
    split: int | None = None  # parts that a long reduction is cut into
    scratch_limit: int | None = None  # in bytes; by default the larger of 256 MiB and the arguments and results
    mapping: str | None = None  # of a reduction on the CPU: one of `MAPPINGS`
    pack: bool | None = None  # whether a contraction on the CPU copies its left operand
    kernels: Any = ()  # settings for single kernels, by the numbers that `explain` shows: {2: {"tile": (64, 64, 32)}}

    def __post_init__(self) -> None:
        for name in ("tf32", "fast_math", "wgmma", "fuse"):
            if not isinstance(getattr(self, name), bool):
                raise ArgumentError(f"Options: {name} is True or False, not {getattr(self, name)!r}")
        self._require("threads", (32, 64, 128, 256, 512, 1024))
        self._require("vector", (1, 2, 4, 8, 16))
        self._require("unroll", range(1, 17))
        self._require("stages", range(1, 9))
        self._require("split", range(1, 4097))
        self._require("scratch_limit", range(1 << 62))
        if self.tile is not None:
            sizes = self.tile if isinstance(self.tile, tuple | list) else ()
            if len(sizes) != 3 or not all(type(n) is int and n > 0 for n in sizes):
                raise ArgumentError(f"Options: tile is three positive integers (rows, columns, depth), not {self.tile}")
            object.__setattr__(self, "tile", tuple(sizes))
        if self.mapping not in (None, *MAPPINGS):
            raise ArgumentError(f"Options: mapping is one of {MAPPINGS}, not {self.mapping!r}")
        if not isinstance(self.pack, bool | None):
            raise ArgumentError(f"Options: pack is True, False or None, not {self.pack!r}")
        object.__setattr__(self, "kernels", _per_kernel(self.kernels))

    def for_kernel(self, number: int) -> Options:
        return replace(self, kernels=(), **dict(dict(self.kernels).get(number, ())))

    def _require(self, name: str, allowed: tuple[int, ...] | range) -> None:
        value = getattr(self, name)
        if value is not None and (type(value) is not int or value not in allowed):
            wanted = f"from {allowed[0]} to {allowed[-1]}" if isinstance(allowed, range) else f"one of {allowed}"
            raise ArgumentError(f"Options: {name} is an integer {wanted}, not {value!r}")

    def __repr__(self) -> str:
        given = {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}
        given |= {"kernels": {number: dict(own) for number, own in self.kernels}} if self.kernels else {}
        return f"tc.Options({', '.join(f'{name}={value!r}' for name, value in given.items())})"


def _per_kernel(given: Any) -> tuple[tuple[int, tuple[tuple[str, Any], ...]], ...]:
    """As sorted tuples of plain values, which hash and go into JSON."""
    try:
        found = {number: dict(settings) for number, settings in dict(given).items()}
    except (TypeError, ValueError):
        raise ArgumentError(f"Options: kernels is like {{2: {{'unroll': 4}}}}, not {given!r}") from None
    for number, settings in found.items():
        if type(number) is not int or number < 1:
            raise ArgumentError(f"Options: kernels are numbered from 1, not {number!r}")
        if unknown := [name for name in settings if name not in PER_KERNEL]:
            raise ArgumentError(f"Options: one kernel cannot have its own {unknown[0]!r}, only {', '.join(PER_KERNEL)}")
    checked = (
        (number, sorted(settings), Options(**settings)) for number, settings in sorted(found.items()) if settings
    )
    return tuple((number, tuple((name, getattr(own, name)) for name in names)) for number, names, own in checked)


@dataclass(frozen=True)
class Gpu:
    """An NVIDIA architecture. The count of multiprocessors, an H100's unless known, only guides tile sizes."""

    arch: str = "sm_90"
    multiprocessors: int = 132

    def __post_init__(self) -> None:
        if not (isinstance(self.arch, str) and re.fullmatch(r"sm_\d{2,3}[af]?", self.arch)) or self.capability < 75:
            raise ArgumentError(f"arch is 'sm_75' or a later architecture such as 'sm_90', not {self.arch!r}")

    @property
    def capability(self) -> int:
        return int(self.arch[3:].rstrip("af"))

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one block can have."""
        return 1024 * {75: 64, 80: 163, 87: 163, 90: 227, 100: 227}.get(self.capability, 99)


@dataclass(frozen=True)
class Cpu:
    """What the CPU mappings need to know of a processor."""

    vector_bytes: int = 32
    vector_registers: int = 16
    multiplies_pairs: bool = False  # of `bfloat16`, as fast as single floats
