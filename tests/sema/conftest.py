import re
import warnings

import pytest

import tc


def last_def(source):
    return tc.define(source)[re.findall(r"\bdef\s+(\w+)\s*[(<]", source)[-1]]


@pytest.fixture
def function():
    """Defines the source, and gives its last def."""
    return last_def


@pytest.fixture
def run():
    """Runs the last def on the reference back end. Any warning fails the test."""

    def run(source, *arguments, **named):
        with warnings.catch_warnings():
            warnings.simplefilter("error", tc.TCWarning)
            return last_def(source)(*arguments, backend="reference", **named)

    return run
