import pytest

import tc
import tensor_comprehensions as old
from tc.compat import debug

FOUND = tc.Options(unroll=2)


@pytest.fixture(autouse=True)
def switches_off(monkeypatch):
    monkeypatch.setattr(debug, "switched_on", set())
    monkeypatch.setattr(old, "SILENT", False)


@pytest.fixture
def searches(monkeypatch):
    """What each search was asked. Each finds `FOUND` at once; the migration page runs real ones."""
    asked = []
    monkeypatch.setattr(tc.Function, "tune", lambda f, *args, **given: asked.append({"name": f.name, **given}) or FOUND)
    return asked


@pytest.fixture
def options_used(monkeypatch):
    used, call = [], tc.Function.__call__
    monkeypatch.setattr(tc.Function, "__call__", lambda f, *a, **k: used.append(k["options"]) or call(f, *a, **k))
    return used
