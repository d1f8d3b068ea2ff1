"""A bound on isl's work, which can grow exponentially. It counts operations, so all machines stop alike."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import islpy as isl

MOST_OPERATIONS = 2_000_000  # a second or two


class TooHard(Exception):
    """The loops keep their source order, for the reason given."""

    @classmethod
    def of(cls, message: str) -> TooHard:
        """From isl's own."""
        if "maximal number of" in message:
            return cls("isl reached the bound on its work")
        return cls(f"isl gave up ({message.rpartition('failed: ')[2].partition(' in ')[0].strip()})")


@contextlib.contextmanager
def bounded() -> Iterator[None]:
    """A nested use has a bound of its own."""
    context = isl.DEFAULT_CONTEXT
    outer = context.get_max_operations()
    context.reset_operations()
    context.set_max_operations(MOST_OPERATIONS)
    try:
        yield
    except isl.Error as error:
        raise TooHard.of("maximal number of operations" if _is_spent() else str(error)) from error
    finally:
        context.set_max_operations(outer)
        context.reset_operations()


def _is_spent() -> bool:
    try:
        isl.Set("{ : }")
    except isl.Error:
        return True
    return False
