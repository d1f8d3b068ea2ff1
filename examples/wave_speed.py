"""Recovers the speed of sound inside a ring of microphones, by differentiating through the wave equation."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy import ndimage, optimize

import tc

RECORD = tc.load(Path(__file__).with_suffix(".tc")).record
BACKGROUND = 0.5  # cells a step; the scheme is stable up to 0.7
RADIUS = 0.38  # of the ring, in sides


def ring(count: int, side: int, turn: float) -> np.ndarray:
    angles = 2 * np.pi * (np.arange(count) + turn) / count
    return np.round(side * (0.5 + RADIUS * np.stack([np.sin(angles), np.cos(angles)], 1))).astype(np.int32)


def experiment(side: int, steps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The arguments of `record` after the speed. Twelve sources each play one pulse, out of turn."""
    from_middle = np.abs(np.mgrid[:side, :side] / (side - 1) - 0.5).max(0)
    damping = 40 / side * np.clip((from_middle - 0.4) / 0.1, 0, 1) ** 2
    period = side / 10 / BACKGROUND
    starts = period + (5 * np.arange(12) % 12) / 12 * steps / 3
    phase = (np.pi * (np.arange(steps)[:, None] - starts) / period) ** 2
    pulses = (1 - 2 * phase) * np.exp(-phase)  # Ricker's wavelet
    return damping.astype(np.float32), ring(12, side, 0.1), pulses.astype(np.float32), ring(96, side, 0.5)


def hidden_speed(side: int) -> np.ndarray:
    y, x = np.mgrid[:side, :side] / side
    discs = [(0.40, 0.38, 0.10, 0.05), (0.60, 0.62, 0.12, -0.04), (0.34, 0.64, 0.05, 0.05)]
    change = sum(size * (np.hypot(y - cy, x - cx) < radius) for cy, cx, radius, size in discs)
    return (BACKGROUND * (1 + ndimage.gaussian_filter(change, side / 100))).astype(np.float32)


def draw(path: Path, hidden: np.ndarray, found: np.ndarray, sources: np.ndarray, receivers: np.ndarray) -> None:
    figure = Figure(figsize=(8, 3.7), layout="constrained")
    panels = figure.subplots(1, 2)
    for panel, title, speed in zip(panels, ("Hidden", "Recovered from the recordings"), (hidden, found)):
        image = panel.imshow(100 * (speed / BACKGROUND - 1), cmap="RdBu_r", vmin=-6, vmax=6)
        panel.plot(*receivers.T[::-1], "k.", markersize=2, label="receivers")
        panel.plot(*sources.T[::-1], "k*", label="sources")
        panel.set(title=title, xticks=[], yticks=[])
    panels[0].legend(loc="lower center", ncols=2, frameon=False)
    figure.colorbar(image, ax=panels, label="speed, % over the background")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=512, help="cells along each side")
    parser.add_argument("--steps", type=int, default=2000, help="time steps; about four times the side")
    parser.add_argument("--iterations", type=int, default=10, help="of L-BFGS")
    parser.add_argument("--picture", type=Path, default="wave_speed.png")
    parser.add_argument("--backend", choices=["cpu", "cuda", "simulator", "reference"])
    args = parser.parse_args()

    setting, hidden = experiment(args.side, args.steps), hidden_speed(args.side)
    heard = RECORD(hidden, *setting, backend=args.backend)
    gradient = RECORD.grad("speed").compile(hidden, *setting, heard, backend=args.backend)
    print(f"the gradient takes {gradient.scratch_bytes / 1e6:.0f} MB of scratch")

    # The unknowns are smoothed, and kept off the ring, where the gradient is sharpest. Both maps are symmetric.
    inside = np.hypot(*(np.mgrid[: args.side, : args.side] / args.side - 0.5)) < RADIUS - 0.05
    energy = np.sum(heard**2, dtype=float)

    def smoothed(field: np.ndarray) -> np.ndarray:
        return ndimage.gaussian_filter(field, args.side / 100, mode="constant") * 100 / args.side

    def speed_of(unknowns: np.ndarray) -> np.ndarray:
        return (BACKGROUND + smoothed(inside * unknowns.reshape(hidden.shape))).astype(np.float32)

    def misfit(unknowns: np.ndarray) -> tuple[float, np.ndarray]:
        speed = speed_of(unknowns)
        residual = RECORD(speed, *setting, backend=args.backend) - heard
        value = np.sum(residual**2, dtype=float) / energy
        print(f"misfit {value:.2e}", flush=True)
        return value, (inside * smoothed(gradient(speed, *setting, residual)) * 2 / energy).ravel()

    limits = {"maxiter": args.iterations, "gtol": 0}
    found = speed_of(optimize.minimize(misfit, np.zeros(hidden.size), jac=True, method="L-BFGS-B", options=limits).x)
    draw(args.picture, hidden, found, setting[1], setting[3])
    error = np.linalg.norm(found - hidden) / np.linalg.norm(BACKGROUND - hidden)
    print(f"drew {args.picture}; the error, as a part of the first guess's, is {error:.2f}")


if __name__ == "__main__":
    main()
