"""Whole numbers of tiles and threads."""

from __future__ import annotations

import math


def ceiling(n: int, unit: int) -> int:
    return -(-n // unit)


def rounded_up(n: int, unit: int) -> int:
    return ceiling(n, unit) * unit


def power_of_two(n: float) -> int:
    """The least that is `n` or more."""
    return 1 << max(0, math.ceil(n) - 1).bit_length()
