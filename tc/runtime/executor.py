"""What the back ends that run a plan have in common."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from tc.plan import Repeat, evaluated


class Executor(Protocol):
    """Made once from a `Plan`, and then called from any thread. It neither allocates nor reads the status."""

    def __call__(self, addresses: Sequence[int], scalars: Sequence[int | float], stream: int = 0) -> None:
        """`addresses` has the first element of each of `plan.buffers`, and `scalars` each of `plan.scalars`."""


def trips(repeat: Repeat, scalars: Mapping[str, int | float]) -> range:
    """The values of its variable. `scalars` has those of the enclosing repeats too."""
    return range(evaluated(repeat.start, scalars), evaluated(repeat.stop, scalars), repeat.period)
