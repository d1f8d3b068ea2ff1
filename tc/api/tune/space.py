"""The options worth trying on a target, and the order in which a search tries them."""

from __future__ import annotations

import itertools
import random
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tc.options import Cpu, Gpu, Options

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
_DRAWS = 500  # random candidates that were all tried before, which end a search


def knobs(target: Gpu | Cpu) -> Knobs:
    if isinstance(target, Cpu):
        return {
            "tile": [None, *_CPU_TILES],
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

    def __init__(self, target: Gpu | Cpu, seed: int) -> None:
        self._knobs = knobs(target)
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
