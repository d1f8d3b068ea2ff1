"""What every back end that runs a plan looks like from outside."""

from collections.abc import Sequence
from typing import Protocol


class Executor(Protocol):
    """Made once from a `Plan`, and then called from any thread. It neither allocates nor reads the status."""

    def __call__(self, addresses: Sequence[int], scalars: Sequence[int | float], stream: int = 0) -> None:
        """`addresses` has the first element of each of `plan.buffers`, and `scalars` each of `plan.scalars`."""
