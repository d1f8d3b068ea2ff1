"""Identifiers for generated code: the author's names where they are safe, and never the same one twice."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter

from tc.ir.words import MATH

_KEYWORDS = """alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t
    class co_await co_return co_yield compl concept const const_cast consteval constexpr constinit continue decltype
    default delete do double dynamic_cast else enum explicit export extern false float for friend goto if inline int
    long mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public register
    reinterpret_cast requires restrict return short signed sizeof static static_assert static_cast struct switch
    template this thread_local throw true try typedef typeid typename typeof typeof_unqual union unsigned using virtual
    void volatile wchar_t while xor xor_eq"""
_PREDEFINED = """threadIdx blockIdx blockDim gridDim warpSize main linux unix i386 errno assert offsetof stdin stdout
    stderr defined isnan isinf isfinite signbit min max abs major minor math_errhandling alloca uint2 uint4"""
_RESERVED = frozenset([*_KEYWORDS.split(), *_PREDEFINED.split(), *MATH, *(f"{name}f" for name in MATH)])
# Our own prefixes and CUDA's, and anything in the style of a macro from a system header.
_TAKEN = re.compile(r"(?i:tc_|cuda|cu_)|[A-Z][A-Z0-9]*_[A-Z0-9]|[A-Z]{3}[A-Z0-9]*$")


def identifier(name: str) -> str:
    """ASCII that no header defines: a Greek letter is spelled out, and `class` becomes `v_class`."""
    letters = [c if c.isascii() else _spelled(c) for c in unicodedata.normalize("NFKD", name[:40])]
    plain = re.sub(r"[\W_]+", "_", "".join(letters)).strip("_")
    return plain if plain[:1].isalpha() and plain not in _RESERVED and not _TAKEN.match(plain) else f"v_{plain}"


def _spelled(character: str) -> str:
    words = unicodedata.name(character, "").split()
    return words[-1].lower() if words[:1] == ["GREEK"] else ""


class Names:
    """With `anonymous`, names only tell the order of first use, so that equal kernels print alike."""

    def __init__(self, anonymous: bool = False) -> None:
        self._anonymous = anonymous
        self._given: dict[object, str] = {}
        self._used: set[str] = set()
        self._counts: Counter[str] = Counter()

    def of(self, symbol: object, wanted: str) -> str:
        if symbol not in self._given:
            stem = name = "v" if self._anonymous else identifier(wanted)
            while name in self._used:
                self._counts[stem] += 1
                name = f"{stem}_{self._counts[stem]}"
            self._used.add(name)
            self._given[symbol] = name
        return self._given[symbol]
