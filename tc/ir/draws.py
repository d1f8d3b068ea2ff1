"""Random numbers: how a seed and coordinates become Philox's keys and counters. docs/language.md promises the bits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeVar

from tc.ir import build
from tc.ir.dtypes import I64
from tc.ir.expr import Expr

ABSENT = I64.limits[0]  # stands in for a coordinate, so that `uniform(s, i)` is not `uniform(s, 0, i)`
_NORMAL_STREAMS = (0x243F6A8885A308D3, 0x13198A2E03707344)  # digits of pi, which keep `normal` apart from `uniform`

Coordinate = TypeVar("Coordinate")


def pairs(coordinates: Sequence[Coordinate], absent: Coordinate) -> list[tuple[Coordinate, Coordinate]]:
    """One for each block. A block's first two words are the next one's key, and the last block has the value."""
    padded = [absent] * (len(coordinates) % 2 if coordinates else 2) + list(coordinates)
    return list(zip(padded[::2], padded[1::2]))


def normal(seed: Expr, *coordinates: Expr) -> Expr:
    """The Box-Muller transform."""
    u, v = (build.op("uniform", build.op("xor", seed, stream), *coordinates) for stream in _NORMAL_STREAMS)
    radius = build.op("sqrt", build.mul(-2, build.op("log", build.sub(1, u))))
    return build.mul(radius, build.op("cos", build.mul(math.tau, v)))
