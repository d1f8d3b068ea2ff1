"""Runs a call on the GPU that has its arrays, in order with the streams of all their libraries."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence
from typing import Any

from tc.diagnostics import Error
from tc.runtime import driver
from tc.runtime.launch import Runner
from tc.runtime.places import Place

_DOING = "run the call"


def on_device(inner: Runner, place: Place, places: Collection[Place]) -> Runner:
    """`inner` queues its work on the stream of `place`. `places` are those of the arrays."""
    others = [other for other in places if other != place and other.device is not None]

    def meet() -> None:
        ours = place.stream()
        for theirs in (other.stream() for other in others):
            if driver.capturing(theirs) or not driver.capturing(ours):  # a graph cannot wait for what is outside it
                driver.follow(ours, theirs)
                driver.follow(theirs, ours)

    def switching(values: Sequence[Any], words: list[Any], unchecked: bool) -> list[Any]:
        with contextlib.ExitStack() as stack:
            for each in (place, *others):
                stack.enter_context(each.current(_DOING))
            meet()
            try:
                return inner(values, words, unchecked)
            finally:
                meet()

    def run(values: Sequence[Any], words: list[Any], unchecked: bool) -> list[Any]:
        try:  # as `driver.attempt` does, at no cost
            return (inner if place.is_current() else switching)(values, words, unchecked)
        except (Error, Warning):
            raise
        except Exception as error:
            raise driver.failure(f"{_DOING} on {place}", error) from error

    return switching if others else run
