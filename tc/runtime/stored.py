"""Reads the JSON files that tc keeps, which anything may since have happened to."""

import itertools
import json
import re
from typing import Any

_DEEPEST = 32  # several times that of any file of ours


def parse(content: bytes) -> Any:
    """Raises `ValueError`. Deep nesting would overflow the C stack while a compilation has lifted Python's limit."""
    steps = (1 if bracket[0] in b"[{" else -1 for bracket in re.finditer(rb"[][{}]", content))
    if any(depth > _DEEPEST for depth in itertools.accumulate(steps)):
        raise ValueError("it is nested too deeply")
    return json.loads(content)
