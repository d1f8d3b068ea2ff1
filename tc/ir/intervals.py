"""Interval arithmetic on unbounded integers. Both ends are inclusive."""

from collections.abc import Sequence

Interval = tuple[int, int]


def _hull(*values: int) -> Interval:
    return min(values), max(values)


def _truth(certain: bool, impossible: bool) -> Interval:
    return int(certain), int(not impossible)


def of(op: str, operands: Sequence[Interval]) -> Interval | None:
    """What the operator can give, were there no overflow; `None` if nothing is known and it cannot overflow."""
    a, b = operands[0]
    c, d = operands[-1]
    match op:
        case "add":
            return a + c, b + d
        case "sub":
            return a - d, b - c
        case "mul":
            return _hull(a * c, a * d, b * c, b * d)
        case "neg":
            return -b, -a
        case "abs":
            return max(a, -b, 0), max(-a, b)
        case "div":
            return _hull(a // c, a // d, b // c, b // d) if c > 0 or d < 0 else (min(a, -b, 0), max(-a, b, 0))
        case "mod":
            return (0, min(b, d - 1)) if a >= 0 and c > 0 else (min(c + 1, 0), max(d - 1, 0))
        case "min":
            return min(a, c), min(b, d)
        case "max":
            return max(a, c), max(b, d)
        case "and" if a >= 0 or c >= 0:
            return 0, min(most for least, most in operands if least >= 0)
        case "or" | "xor" if a >= 0 and c >= 0:
            return 0, (1 << max(b, d).bit_length()) - 1
        case "shr" if a >= 0:
            return (a >> d, b >> c) if c >= 0 else (0, b)
        case "shl":
            return _hull(a << c, a << d, b << c, b << d) if c >= 0 and d < 31 else (-(1 << 64), 1 << 64)
        case "popcount":
            return 0, 64
        case "lt":
            return _truth(b < c, a >= d)
        case "le":
            return _truth(b <= c, a > d)
        case "eq":
            return _truth(a == b == c == d, b < c or d < a)
        case "ne":
            return _truth(b < c or d < a, a == b == c == d)
    return None
