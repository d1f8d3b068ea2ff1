"""A bound on isl's work, which can grow exponentially. It counts operations, so all machines stop alike."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import islpy as isl

MOST_OPERATIONS = 2_000_000  # a second or two


class TooHard(Exception):
    """The loops keep their source order, for the reason given."""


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
        if "maximal number of operations" in str(error) or _is_spent():
            raise TooHard("isl reached the bound on its work") from None
        raise TooHard(f"isl gave up ({str(error).rpartition('failed: ')[2].partition(' in ')[0]})") from error
    finally:
        context.set_max_operations(outer)
        context.reset_operations()


def _is_spent() -> bool:
    try:
        isl.Set("{ : }")
    except isl.Error:
        return True
    return False
