"""What the stages ask about a scatter that combines."""

from __future__ import annotations

from tc.ir.program import Range, Statement, Update, volume

CROWD = 4096  # terms for one element; a running total of more would drift, and threads would queue for it
PRIVATE_BYTES = 32 << 10  # of targets, of which a block can keep its own copies


def crowd(update: Update) -> int:
    """Terms for each element of the target."""
    return volume(map(Range.of, update.axes)) // update.target.size if update.target.size else 0


def is_histogram(statement: Statement) -> bool:
    """Whether it combines a crowd of terms into each of a few elements."""
    if not isinstance(statement, Update) or not statement.op or not all(r.constant for r in statement.ranges):
        return False
    return crowd(statement) >= CROWD and statement.target.nbytes <= PRIVATE_BYTES
