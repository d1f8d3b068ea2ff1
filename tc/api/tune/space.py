"""The options worth trying on a target, and the order in which a search tries them."""

from __future__ import annotations

import itertools
import random
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tc.options import MAPPINGS, PER_KERNEL, Cpu, Gpu, Options

Knobs = Mapping[str, Sequence[Any]]  # values for fields of `Options`, the most promising first

_GPU_TILES = [
    (rows, columns, depth)
    for depth in (32, 64, 16, 8)
    for rows, columns in [(128, 128), (64, 64), (128, 64), (64, 128), (128, 256), (256, 128), (32, 64), (32, 32)]
]
_CPU_TILES = [
    (rows, columns, depth)
    for depth in (256, 512, 128)
    for rows, columns in [(192, 192), (96, 64), (384, 128), (96, 384), (48, 96), (512, 256), (24, 32)]
]
_TILE_LENGTHS = range(8, 1025)
_PATIENCE = 4  # values of a knob that change nothing, before it counts as one that the program does not read
_SHARE_OF_FUSION = 0.2
_DRAWS = 500  # random candidates that were all tried before, which end a search


def knobs(target: Gpu | Cpu) -> Knobs:
    if isinstance(target, Cpu):
        return {
            "mapping": [None, *MAPPINGS[::-1]],
            "tile": [None, *_CPU_TILES],
            "pack": [None, True, False],
            "unroll": [None, 2, 4, 1, 8, 3, 6],
            "vector": [None, *(lanes for lanes in (8, 4) if 4 * lanes < target.vector_bytes), 1],
            "split": [None, 1, 4, 16, 2, 64],
            "fuse": [True, False],
        }
    return {
        "wgmma": [False, True] if target.capability == 90 else [False],
        "tile": [None, *_GPU_TILES],
        "threads": [None, 256, 128, 512, 64, 1024, 32],
        "unroll": [None, 2, 4, 1, 8],
        "stages": [None, 2, 3, 4, 5, 1],
        "split": [None, 1, 4, 16, 2, 8, 64, 256],
        "vector": [None, 1, 2, 4, 8],
        "fuse": [True, False],
    }


def mutated(options: Options, choices: Knobs, rng: random.Random) -> Options:
    """With up to three of the knobs drawn afresh."""
    names = rng.sample(list(choices), min(len(choices), rng.randint(2, 3)))
    return replace(options, **{name: rng.choice(choices[name]) for name in names})


def _tiles_around(tile: tuple[int, int, int] | None) -> Iterator[tuple[int, ...]]:
    for axis, length in enumerate(tile or ()):
        for changed in (length * 2, length // 2):
            if tile and changed in _TILE_LENGTHS:
                yield (*tile[:axis], changed, *tile[axis + 1 :])


class Walk:
    """Turns one knob of the best options at a time, each in turn, and several at random when those run out."""

    def __init__(self, target: Gpu | Cpu, seed: int, names: Collection[str] | None = None) -> None:
        self._knobs = {name: values for name, values in knobs(target).items() if names is None or name in names}
        self._turns = itertools.cycle(self._knobs)
        self._rng = random.Random(seed)
        self._idle: Counter[str] = Counter()
        self._live: set[str] = set()

    def propose(self, best: Options, tried: Collection[Options]) -> Options | None:
        for name in itertools.islice(self._turns, len(self._knobs)):
            if name in self._live or self._idle[name] < _PATIENCE:
                values = [*(_tiles_around(best.tile) if name == "tile" else ()), *self._knobs[name]]
                neighbours = (replace(best, **{name: value}) for value in values)
                if found := next((options for options in neighbours if options not in tried), None):
                    return found
        live = {name: values for name, values in self._knobs.items() if name in self._live}
        drawn = (mutated(best, live, self._rng) for _ in range(_DRAWS))
        return next((options for options in drawn if options not in tried), None)

    def learn(self, best: Options, candidate: Options, changed_plan: bool) -> None:
        turned = [name for name in self._knobs if getattr(best, name) != getattr(candidate, name)]
        if not changed_plan:
            self._idle.update(turned)
        elif len(turned) == 1:
            self._live.update(turned)


class Walks:
    """A walk for each set of equal kernels, which gets trials in proportion to its share of the time."""

    def __init__(self, target: Gpu | Cpu, seed: int, shares: Mapping[tuple[int, ...], float]) -> None:
        self._walks = {numbers: Walk(target, seed, PER_KERNEL) for numbers in shares if len(shares) > 1}
        self._walks[()] = Walk(target, seed, ["fuse", "vector"] if self._walks else None)  # for the whole program
        self._shares = {**shares, (): _SHARE_OF_FUSION}
        self._trials: Counter[tuple[int, ...]] = Counter()

    def propose(self, best: Options, tried: Collection[Options]) -> Options | None:
        for numbers in sorted(self._walks, key=lambda own: (1 + self._trials[own]) / self._shares[own]):
            seen = [own for o in tried if _with(best, numbers, own := _of(o, numbers)) == o]
            if found := self._walks[numbers].propose(_of(best, numbers), seen):
                return _with(best, numbers, found)
            del self._walks[numbers]
        return None

    def learn(self, best: Options, candidate: Options, changed_plan: bool) -> None:
        is_whole = _of(best, ()) != _of(candidate, ())  # every kernel inherits that, but it was no trial of theirs
        for numbers, walk in self._walks.items():
            if not (numbers and is_whole) and (before := _of(best, numbers)) != (after := _of(candidate, numbers)):
                walk.learn(before, after, changed_plan)
                self._trials[numbers] += changed_plan


def _of(options: Options, numbers: tuple[int, ...]) -> Options:
    return options.for_kernel(numbers[0]) if numbers else replace(options, kernels=())


def _with(options: Options, numbers: tuple[int, ...], own: Options) -> Options:
    if not numbers:
        return replace(own, kernels=options.kernels)
    settings = {name: getattr(own, name) for name in PER_KERNEL if getattr(own, name) != getattr(options, name)}
    return replace(options, kernels=dict(options.kernels) | dict.fromkeys(numbers, settings))
