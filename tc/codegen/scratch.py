"""Lays the temporaries out in one allocation, reusing the space of those that are no longer needed."""

from __future__ import annotations

from collections.abc import Sequence

from tc.loops import Array
from tc.plan import SCRATCH_ALIGNMENT


def lay_out(steps: Sequence[Sequence[Array]]) -> tuple[dict[Array, int], int]:
    """Each array's offset, and the size of the whole. An array lives from the first step that has it to the last."""
    last = {array: n for n, step in enumerate(steps) for array in step}
    offsets: dict[Array, int] = {}
    live: dict[Array, tuple[int, int]] = {}
    total = 0
    for n, step in enumerate(steps):
        for array in sorted((a for a in dict.fromkeys(step) if a not in offsets), key=lambda a: -a.size):
            size, start = array.size * array.dtype.bytes, 0
            for begin, end in sorted(live.values()):
                if start + size <= begin:
                    break
                start = max(start, end + -end % SCRATCH_ALIGNMENT)
            offsets[array], live[array] = start, (start, start + size)
            total = max(total, start + size)
        live = {array: span for array, span in live.items() if last[array] > n}
    return offsets, total
