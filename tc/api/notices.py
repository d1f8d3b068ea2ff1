"""Warnings: given once, and pointing at the user's own line."""

from __future__ import annotations

import re
import sys
import warnings
from collections.abc import Iterable, Mapping
from types import FrameType

from tc.diagnostics import TCWarning
from tc.pipeline import plans
from tc.pipeline.front import Unit

RECOMPILATION_LIMIT = 32
_OURS = ("tc", "tensor_comprehensions")


def warn(message: str) -> None:
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _OURS:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, TCWarning, stacklevel=level)


def warn_once(messages: Iterable[str], given: set[str]) -> None:
    """A warning about the same place is the same warning, whatever sizes or callers it cites."""
    for message in messages:
        place, _, words = message.partition("\n")[0].partition(": ")
        identity = place + re.sub(r"\d[\d,]*", "", words)
        if identity not in given:
            warn(message)
            given.add(identity)


def check(unit: Unit, signature: plans.Signature) -> plans.Checked:
    """The checked program, with its warnings given."""
    checked = plans.check(unit, signature)
    warn_once(checked.warnings, unit.script.warned)
    return checked


class Recompilations:
    """Watches what one def is compiled for, and says so when that keeps changing."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._seen: set[tuple[tuple[tuple[str, str], object], ...]] = set()

    def record(self, traits: Mapping[tuple[str, str], object]) -> None:
        """`traits` is keyed by parameter and aspect, such as `("X", "shape")`."""
        if len(self._seen) >= RECOMPILATION_LIMIT:
            return
        self._seen.add(tuple(traits.items()))
        if len(self._seen) < RECOMPILATION_LIMIT:
            return
        values: dict[tuple[str, str], set[object]] = {}
        for trait, value in (item for items in list(self._seen) for item in items):
            values.setdefault(trait, set()).add(value)
        parameter, aspect = max(values, key=lambda trait: len(values[trait]))
        remedy = {
            "shape": "Pad it to a few fixed sizes, and pass the length in use as a scalar.",
            "layout": "Pass a contiguous copy, or the whole array and an offset.",
            "value": "It decides a shape or a stride, so each value needs its own kernels.",
        }.get(aspect, "")
        warn(
            f"{self._name} has been compiled {RECOMPILATION_LIMIT} times, mostly because the {aspect} of "
            f"{parameter} keeps changing. {remedy}".strip()
        )
