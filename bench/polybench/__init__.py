"""PolyBench's stencils, solvers and dynamic programs: their TC source, and their arguments at any size."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

SOURCE = Path(__file__).with_name("programs.tc").read_text(encoding="utf-8")


def _uniform(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).random(shape)


def _integers(below: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(shape).integers(0, below, shape, np.int32)


def _definite(n: int) -> np.ndarray:
    return _uniform(n, n) + _uniform(n, n).T + 2 * n * np.eye(n)


# For each def, the size that it is timed at, and its arguments at a size.
CASES: dict[str, tuple[int, Callable[[int], list[Any]]]] = {
    "jacobi_1d": (2_000_000, lambda n: [_uniform(n), _uniform(n), 24]),
    "jacobi_2d": (1300, lambda n: [_uniform(n, n), _uniform(n, n), 24]),
    "heat_3d": (120, lambda n: [_uniform(n, n, n), _uniform(n, n, n), 12]),
    "fdtd_2d": (1000, lambda n: [*(_uniform(n, n + n // 5) * k for k in (1, 2, 3)), _uniform(48)]),
    "seidel_2d": (1000, lambda n: [_uniform(n, n), 10]),
    "adi": (1000, lambda n: [_uniform(n, n), _uniform(n, n), 10]),
    "trisolv": (2000, lambda n: [_definite(n), _uniform(n)]),
    "lu": (1000, lambda n: [_definite(n)]),
    "ludcmp": (1000, lambda n: [_definite(n), _uniform(n)]),
    "cholesky": (1000, lambda n: [_definite(n)]),
    "gramschmidt": (600, lambda n: [_uniform(n + n // 5, n) - 0.5, np.zeros((n, n))]),
    "durbin": (4000, lambda n: [0.5 / (1 + np.arange(n)) ** 0.5, np.zeros(n)]),
    "floyd_warshall": (1000, lambda n: [_integers(1000, n, n) + 1]),
    "nussinov": (800, lambda n: [_integers(4, n), np.zeros((n, n), np.int32)]),
}


def copied(arguments: list[Any]) -> list[Any]:
    return [a.copy() if isinstance(a, np.ndarray) else a for a in arguments]
