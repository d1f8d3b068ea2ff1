"""`uniform` on arrays, by Philox4x32-10."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tc.ir import draws

Array = NDArray[Any]
_WORD = 0xFFFFFFFF


def _words(value: Array) -> tuple[Array, Array]:
    bits = value.astype(np.uint64)
    return bits & _WORD, bits >> 32


def block(key: Array, first: Array, second: Array) -> tuple[Array, Array, Array, Array]:
    """The four words for a key and the two halves of a counter, which have 64 bits each."""
    (low, high), (a, b), (c, d) = _words(key), _words(first), _words(second)
    for _ in range(10):
        p, q = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (q >> 32) ^ b ^ low, q & _WORD, (p >> 32) ^ d ^ high, p & _WORD
        low, high = (low + 0x9E3779B9) & _WORD, (high + 0xBB67AE85) & _WORD
    return a, b, c, d


def uniform(key: Array, *coordinates: Array) -> Array:
    *earlier, (first, last) = draws.pairs(coordinates, np.asarray(draws.ABSENT))
    for pair in earlier:
        low, high, _, _ = block(key, *pair)
        key = high << 32 | low
    word = np.choose(last & 3, block(key, first, last >> 2))
    return np.asarray((word >> 8) * 2.0**-24, np.float32)
