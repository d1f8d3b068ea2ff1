"""Solves Poisson's equation on a square by conjugate gradients. The whole solver is one call of poisson.tc."""

import argparse
import functools
from pathlib import Path

import numpy as np

import tc

PROGRAM = tc.load(Path(__file__).with_suffix(".tc"))


def laplacian(side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Minus the five-point Laplacian inside the unit square, as compressed rows: starts, columns and entries."""
    number = np.pad(np.arange(side * side, dtype=np.int32).reshape(side, side), 1, constant_values=-1)
    around = [number[:-2, 1:-1], number[1:-1, :-2], number[1:-1, 1:-1], number[1:-1, 2:], number[2:, 1:-1]]
    columns = np.stack(around, -1).reshape(-1, 5)
    entries = np.broadcast_to(np.array([-1.0, -1, 4, -1, -1]) * (side + 1) ** 2, columns.shape)
    inside = columns >= 0
    return np.cumsum([0, *inside.sum(1)], dtype=np.int32), columns[inside], entries[inside]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=128, help="unknowns along each side")
    parser.add_argument("--backend", choices=["cpu", "cuda", "simulator", "reference"])
    args = parser.parse_args()

    # Five points differentiate a cubic exactly, so this solves the discrete problem as well as the real one.
    y, x = (np.mgrid[: args.side, : args.side] + 1) / (args.side + 1)
    exact = (x - x**3) * (y - y**2)
    source = 6 * x * (y - y**2) + 2 * (x - x**3)

    matrix = laplacian(args.side)
    solve = functools.partial(PROGRAM.conjugate_gradients, *matrix, source.ravel(), source.size, backend=args.backend)
    for tolerance in (1e-2, 1e-6, 1e-10, 1e-14):  # compiled once: the tolerance is passed at launch
        found, residual, steps = solve(tolerance)
        error = np.abs(found - exact.ravel()).max()
        print(f"tolerance {tolerance:.0e}: {steps:5} steps, residual {residual:.1e}, greatest error {error:.1e}")


if __name__ == "__main__":
    main()
